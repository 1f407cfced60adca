apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: pvisor
handler: pvisor
# What a pod takes beside its containers: see "Size" in docs/kubernetes.md.
overhead:
  podFixed:
    memory: 128Mi
    cpu: 250m
scheduling:
  nodeSelector:
    pvisor: "true"
