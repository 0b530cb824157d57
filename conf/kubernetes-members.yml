# Three members, each on its own machine and volume. Push the image, correct its name below, and then:
#   openssl rand -hex 32 > peer-secret
#   kubectl create secret generic hoofbeat --from-file=peer-secret --from-file=admin-password
#   kubectl apply -f conf/kubernetes-members.yml

# Clients connect to this.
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
# This gives each member its name. None is ready until they have found each other by those names.
apiVersion: v1
kind: Service
metadata:
  name: hoofbeat-members
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: hoofbeat}
  ports:
    - {name: redis, port: 61680}
    - {name: sentinel, port: 61681}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hoofbeat
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: hoofbeat}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hoofbeat
spec:
  serviceName: hoofbeat-members
  replicas: 3
  # The first member cannot become ready alone. Updates still go one member at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: hoofbeat}
  template:
    metadata:
      labels: {app: hoofbeat}
    spec:
      automountServiceAccountToken: false
      # This allows for a switchover, for shutdown_notice, and for shutdown_grace, which is 30 s.
      terminationGracePeriodSeconds: 60
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: hoofbeat}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hoofbeat
          image: registry.example.com/hoofbeat
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: HOOFBEAT_PEER_NAME, value: "$(POD_NAME).hoofbeat-members"}
            - {name: HOOFBEAT_PEERS, value: "hoofbeat-0.hoofbeat-members,hoofbeat-1.hoofbeat-members,hoofbeat-2.hoofbeat-members"}
            - {name: HOOFBEAT_PEER_SECRET_FILE, value: /etc/hoofbeat/peer-secret}
            - {name: HOOFBEAT_ADMIN_PASSWORD_FILE, value: /etc/hoofbeat/admin-password}
            - {name: HOOFBEAT_LOG_FORMAT, value: json}
            # It goes on serving until the Service has stopped sending it connections.
            - {name: HOOFBEAT_SHUTDOWN_NOTICE, value: 5s}
            # Queues must fit in Redis's memory unless you name a bucket, or a volume that all members share.
            # - {name: HOOFBEAT_PAGE_STORE, value: "s3://backlog/hoofbeat?region=eu-west-1"}
          ports:
            - {name: stomp, containerPort: 61613}
            - {name: http, containerPort: 8161}
          # There is no liveness probe, since a member that is waiting for the others has no HTTP port yet.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          # Redis takes up to half of the limit.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /etc/hoofbeat, readOnly: true}
            # HTTP bodies over 64 KiB are spooled here, and backup and restore work here.
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: hoofbeat}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
