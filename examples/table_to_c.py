"""Turn a raw table into a C file and an ONNX model, in the current directory."""

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.datasets import load_diabetes

import lowlands as ll

# A real dataset, saved like a German spreadsheet: a title line, semicolons and decimal commas.
patients = load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progress"})
patients["sex"] = patients.sex.map({1: "group A", 2: "group B"})
patients.loc[::25, "bp"] = np.nan
patients.insert(0, "Patient ID", range(5000, 5000 + len(patients)))
with open("patients.csv", "w", newline="") as file:
    file.write("Diabetes study\n\n")
    patients.to_csv(file, sep=";", decimal=",", na_rep="?", index=False)

results = ll.fit("patients.csv", target="progress", out="results/patients")
print(results.problem().columns.to_string(index=False))
print(results)

compressed = ll.compress(results, within=0.05, seconds=3)
print(compressed)
print(compressed.model().to_c("patients.c", overwrite=True))
compressed.model().to_onnx("patients.onnx", overwrite=True)

new_patients = patients.head(5)
numeric_inputs = new_patients.drop(columns=["Patient ID", "sex", "progress"]).to_numpy(float)
inputs = {"X": numeric_inputs, "categories": new_patients[["sex"]].to_numpy()}
(onnx_predictions,) = onnxruntime.InferenceSession("patients.onnx").run(None, inputs)
print(
    pd.DataFrame(
        {"Lowlands": compressed.predict(new_patients), "ONNX Runtime": onnx_predictions[:, 0]}
    )
)
np.testing.assert_allclose(onnx_predictions[:, 0], compressed.predict(new_patients), rtol=1e-9)
