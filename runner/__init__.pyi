from .analysis.comparison.comparison import Comparison as Comparison
from .analysis.result_reader import Best as Best
from .analysis.results import CompressionResults as CompressionResults
from .analysis.results import FitResults as FitResults
from .analysis.results import LandscapeResults as LandscapeResults
from .analysis.results import Results as Results
from .api import compress as compress
from .api import fit as fit
from .api import load as load
from .api import resume as resume
from .api import run as run
from .estimators import NetworkClassifier as NetworkClassifier
from .estimators import NetworkRegressor as NetworkRegressor
from .experiments.sweeps import grid as grid
from .models.model import Model as Model
from .models.model import load_model as load_model
from .problems.function import FunctionProblem as FunctionProblem
from .problems.function import LeastSquaresProblem as LeastSquaresProblem
from .problems.jax import JaxProblem as JaxProblem
from .problems.network import NetworkProblem as NetworkProblem
from .problems.policy import PolicyProblem as PolicyProblem
from .problems.torch import TorchProblem as TorchProblem
from .store.progress_file import Progress as Progress
from .strategies.algorithms.annealing import Annealing as Annealing
from .strategies.algorithms.ask_tell import AskTell as AskTell
from .strategies.algorithms.basin_hopping import Hopping as Hopping
from .strategies.algorithms.cma import CMA as CMA
from .strategies.algorithms.differential_evolution import (
    DifferentialEvolution as DifferentialEvolution,
)
from .strategies.algorithms.islands import Islands as Islands
from .strategies.algorithms.population_hopping import PopulationHopping as PopulationHopping
from .strategies.algorithms.portfolio import Portfolio as Portfolio
from .strategies.algorithms.restarts import Restarts as Restarts
from .strategies.algorithms.sampling import Sampling as Sampling
from .strategies.base import Strategy as Strategy
from .strategies.common.errors import LowlandsError as LowlandsError
from .strategies.common.records import Descent as Descent
from .strategies.common.records import Log as Log
from .strategies.execution.context import Context as Context
from .strategies.local.optimiser import Optimiser as Optimiser
from .strategies.objectives.black_box.policy import Policy as Policy
from .workflows.interruption import Interrupted as Interrupted
from .workflows.interruption import Terminated as Terminated

__version__: str
