# A KubeRay RayJob (operator 1.6 or newer). Replace the image with one that has Python 3.14, Lowlands
# and its `cluster` extra, and the claim with a ReadWriteMany volume that holds the experiment and
# its data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lowlands
spec:
  # Each retry gets a new cluster, and finds the last commit on the volume.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  entrypoint: >-
    sh -c 'if [ -e /shared/results/sweep/manifest.json ];
    then exec lowlands resume /shared/results/sweep --experiment /shared/sweep.toml --address auto --workers 64;
    else exec lowlands run /shared/sweep.toml --out /shared/results/sweep --address auto --workers 64; fi'
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "30"
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: example.org/your-image:tag
              resources:
                limits: { cpu: 2, memory: 8Gi }
              volumeMounts:
                - { name: shared, mountPath: /shared }
          volumes:
            - name: shared
              persistentVolumeClaim: { claimName: lowlands }
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: example.org/your-image:tag
                resources:
                  limits: { cpu: 8, memory: 8Gi }
