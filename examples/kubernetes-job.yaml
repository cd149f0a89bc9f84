# Two machines of eight GPUs. Pods are replaced after exit 75, and the Job fails on exit 2.
# Needs Kubernetes 1.31, an image with onward, and a ReadWriteMany volume that holds job.yaml and the data.
apiVersion: v1
kind: Service
metadata:
  name: onward
spec:
  clusterIP: None # gives the first pod the name onward-0.onward
  publishNotReadyAddresses: true
  selector:
    job-name: onward
---
apiVersion: batch/v1
kind: Job
metadata:
  name: onward
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6 # a crash on one machine counts once for each pod
  activeDeadlineSeconds: 1209600 # two weeks; it also ends the retries of an outage that never passes
  podReplacementPolicy: Failed # the old pod finishes its save before the new one starts
  podFailurePolicy:
    rules:
      - action: FailJob # bad input: trying again will not help
        onExitCodes: { containerName: onward, operator: In, values: [2] }
      - action: Ignore # stopped and saved, or an outage: start again, without counting a failure
        onExitCodes: { containerName: onward, operator: In, values: [75] }
      - action: Ignore # evicted before the save was done
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: onward
      restartPolicy: Never # which podFailurePolicy requires
      terminationGracePeriodSeconds: 300 # one micro-batch and one save
      containers:
        - name: onward
          image: YOUR_IMAGE
          # With no shell in between, since only the container's first process gets SIGTERM.
          command: [onward, train, /shared/job.yaml]
          args:
            - --output-dir=/shared/runs/onward
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --rdzv-endpoint=onward-0.onward:29400
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: ONWARD_CACHE, value: /shared/token-cache }
            - { name: HF_HOME, value: /shared/huggingface } # so that a new pod downloads nothing
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: shared, mountPath: /shared }
            - { name: shm, mountPath: /dev/shm } # NCCL needs more than the default 64 MiB
      volumes:
        - name: shared
          persistentVolumeClaim: { claimName: YOUR_CLAIM }
        - name: shm
          emptyDir: { medium: Memory }
