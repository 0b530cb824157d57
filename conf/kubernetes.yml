# Two nodes on a Redis that you provide. Push the image, correct its name below, and then:
#   kubectl create secret generic hoofbeat --from-file=redis-url --from-file=admin-password
#   kubectl apply -f conf/kubernetes.yml

apiVersion: v1
kind: Service
metadata:
  name: hoofbeat
spec:
  selector: {app: hoofbeat}
  ports:
    - {name: stomp, port: 61613}
    - {name: http, port: 8161}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hoofbeat
spec:
  replicas: 2
  selector:
    matchLabels: {app: hoofbeat}
  template:
    metadata:
      labels: {app: hoofbeat}
    spec:
      automountServiceAccountToken: false
      # This allows for shutdown_notice, and for shutdown_grace, which is 30 s.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hoofbeat
          image: registry.example.com/hoofbeat
          env:
            - {name: HOOFBEAT_REDIS_FILE, value: /etc/hoofbeat/redis-url}
            - {name: HOOFBEAT_ADMIN_PASSWORD_FILE, value: /etc/hoofbeat/admin-password}
            - {name: HOOFBEAT_LOG_FORMAT, value: json}
            # It goes on serving until the Service has stopped sending it connections.
            - {name: HOOFBEAT_SHUTDOWN_NOTICE, value: 5s}
          ports:
            - {name: stomp, containerPort: 61613}
            - {name: http, containerPort: 8161}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          # Not /healthz, which fails while Redis is away. A restart does not cure that.
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/hoofbeat, readOnly: true}
            # HTTP bodies over 64 KiB are spooled here, and backup and restore work here.
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: hoofbeat}
        - name: scratch
          emptyDir: {}
