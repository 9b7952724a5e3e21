# An agent with unstall as a native sidecar (Kubernetes 1.29 or later). See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: agent
        unstall: sidecar
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      # The sidecar gets SIGTERM once the agent has ended, so this covers both: 30 s, then the 25 s drain.
      terminationGracePeriodSeconds: 60
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: unstall
          image: unstall:local
          restartPolicy: Always
          env:
            - name: UNSTALL_NOTIFY_URL
              valueFrom:
                secretKeyRef: {name: unstall, key: notify-url, optional: true}
            - name: UNSTALL_NOTIFY_SECRET
              valueFrom:
                secretKeyRef: {name: unstall, key: notify-secret, optional: true}
          ports:
            - {name: unstall-admin, containerPort: 8878}
          # The agent starts only after this passes, and by then the bundle is written.
          startupProbe:
            httpGet: {path: /healthz, port: 8878}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: 8878}
            timeoutSeconds: 5
          # Patient, because a restart ends every open stream.
          livenessProbe:
            httpGet: {path: /healthz, port: 8878}
            timeoutSeconds: 5
            failureThreshold: 6
          # No CPU limit: throttling would delay every token. The memory limit leaves room for --max-held-size.
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 768Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 8877
            runAsGroup: 8877
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: unstall, mountPath: /var/lib/unstall}
      containers:
        - name: agent
          # Put your agent's image and command here. This one asks for a list of models once a minute, with no key.
          image: curlimages/curl
          command: [sh, -c, "while :; do curl -sS https://api.openai.com/v1/models; sleep 60; done"]
          env:
            - {name: HTTPS_PROXY, value: "http://127.0.0.1:8877"}
            - {name: https_proxy, value: "http://127.0.0.1:8877"}
            - {name: HTTP_PROXY, value: "http://127.0.0.1:8877"}
            - {name: http_proxy, value: "http://127.0.0.1:8877"}
            # Cloud credentials come from link-local addresses, and those calls have no need of the proxy.
            - {name: NO_PROXY, value: "localhost,127.0.0.1,::1,.svc,.cluster.local,169.254.169.254,169.254.170.23"}
            - {name: no_proxy, value: "$(NO_PROXY)"}
            - {name: NODE_USE_ENV_PROXY, value: "1"}
            - {name: SSL_CERT_FILE, value: /etc/unstall/bundle.pem}
            - {name: REQUESTS_CA_BUNDLE, value: /etc/unstall/bundle.pem}
            - {name: AWS_CA_BUNDLE, value: /etc/unstall/bundle.pem}
            - {name: NODE_EXTRA_CA_CERTS, value: /etc/unstall/bundle.pem}
            - {name: CODEX_CA_CERTIFICATE, value: /etc/unstall/bundle.pem}
            - {name: CURL_CA_BUNDLE, value: /etc/unstall/bundle.pem}
            - {name: GIT_SSL_CAINFO, value: /etc/unstall/bundle.pem}
            - {name: DENO_CERT, value: /etc/unstall/bundle.pem}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Only the public folder: neither fsGroup nor an agent that runs as root can then expose the key.
            - {name: unstall, mountPath: /etc/unstall, subPath: trust, readOnly: true}
      volumes:
        - name: unstall
          emptyDir: {sizeLimit: 1Gi}
