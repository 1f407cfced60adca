# Eight rollouts from the checkpoint that the node has registered as `warm`; see docs/fork.md.
# Make that checkpoint from a pod with this same template, and the annotation's value `none`.
apiVersion: batch/v1
kind: Job
metadata:
  name: rollouts
spec:
  completions: 8
  parallelism: 8
  completionMode: Indexed
  template:
    metadata:
      annotations:
        pvisor.checkpoint: warm
    spec:
      runtimeClassName: pvisor
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: rollout
          image: debian:12
          # The prefix runs once. A rollout goes on from the loop, and has a new name.
          command:
            - sh
            - -c
            - |
              seq 1000000 >/prefix
              while [ "$(hostname)" = "$HOSTNAME" ]; do sleep 0.1; done
              echo "$(hostname) starts with $(wc -l </prefix) lines"
          resources:
            limits:
              memory: 512Mi
