# Installs pVisor on each node that has the label pvisor=true. Build the image from the Containerfile
# beside this, and put its name below.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pvisor-installer
  namespace: kube-system
spec:
  selector:
    matchLabels: { app: pvisor-installer }
  template:
    metadata:
      labels: { app: pvisor-installer }
    spec:
      nodeSelector:
        pvisor: "true"
      # systemctl talks only to a systemd that it can see.
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      tolerations:
        - operator: Exists
      initContainers:
        - name: install
          image: localhost/pvisor-installer:0.1.0
          imagePullPolicy: IfNotPresent
          # The arguments go to `pvisor setup`, for instance --allow-emulation.
          command: [/pvisor/install-node]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: { privileged: true }
          volumeMounts:
            - { name: host, mountPath: /host }
      containers:
        - name: done
          image: localhost/pvisor-installer:0.1.0
          imagePullPolicy: IfNotPresent
          command: [sleep, "2147483647"]
          resources:
            requests: { cpu: 1m, memory: 4Mi }
      volumes:
        - name: host
          hostPath: { path: / }
