apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: agent
  template:
    spec:
      initContainers:
        # Loads redirect.nft into the pod's network namespace and exits; nothing else keeps a capability.
        - name: unstall-redirect
          image: unstall-redirect:local
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
        - name: unstall
          env:
            - {name: UNSTALL_TRANSPARENT, value: "127.0.0.1:8879"}
