# The same pod for a program that ignores proxy variables. It must still trust the bundle.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - path: patch.yaml
