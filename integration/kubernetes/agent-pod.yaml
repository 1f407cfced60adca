# A place for a coding agent to work: `kubectl exec -it agent -- bash`.
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  runtimeClassName: pvisor
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 2
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: agent
      image: node:22
      command: [sleep, "2147483647"]
      workingDir: /workspace
      env:
        - name: MODEL_API_KEY
          valueFrom:
            secretKeyRef: { name: agent, key: model-api-key, optional: true }
      resources:
        requests: { cpu: 250m, memory: 512Mi }
        limits: { cpu: "2", memory: 2Gi }
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: workspace, mountPath: /workspace }
  volumes:
    - name: workspace
      emptyDir: {}
