# One replica on two nodes, for Kubeflow's MPI Operator. See docs/production.md.
# It needs the image from deploy/Containerfile, a claim named models, and a secret named tandem.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: tandem
spec:
  slotsPerWorker: 1  # GPUs on a node
  runLauncherAsWorker: true  # so rank 0, and the port, are in the launcher's pod
  runPolicy:
    backoffLimit: 1000
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          labels: {app: tandem}
        spec:
          terminationGracePeriodSeconds: 40
          containers:
            - name: tandem
              image: tandem
              args: [serve, /models/Qwen2.5-14B-Instruct, --hostfile, /etc/mpi/hostfile,
                     --host, 0.0.0.0, --log-format, json]
              env:
                - name: TANDEM_API_KEY
                  valueFrom:
                    secretKeyRef: {name: tandem, key: api-key}
              ports:
                - containerPort: 8000
              # The port opens once every rank has started.
              startupProbe:
                httpGet: {path: /ping, port: 8000}
                periodSeconds: 2
                failureThreshold: 60
              livenessProbe:
                httpGet: {path: /ping, port: 8000}
              readinessProbe:
                httpGet: {path: /ready, port: 8000}
                periodSeconds: 1
              # The service needs a moment to stop sending requests.
              lifecycle:
                preStop:
                  exec:
                    command: [sleep, "5"]
              resources: &resources
                limits: {nvidia.com/gpu: 1}
              volumeMounts: &mounts
                - {name: models, mountPath: /models, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: models}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
    Worker:
      replicas: 1
      template:
        spec:
          containers:
            - name: tandem
              image: tandem
              command: [sh, -c, ssh-keygen -A && exec /usr/sbin/sshd -De]
              resources: *resources
              volumeMounts: *mounts
          volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: tandem-api
spec:
  selector: {app: tandem}
  ports:
    - port: 8000
