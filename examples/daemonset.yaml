# profd on every GPU node. Build the image from one that has Python and libbpf: `pip install .`
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: profd
spec:
  selector:
    matchLabels: {app: profd}
  template:
    metadata:
      labels: {app: profd}
    spec:
      hostPID: true  # to know its clients, and to sample them
      hostNetwork: true  # for the node's own name in the traces; it listens on no port
      automountServiceAccountToken: false
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: profd
          image: profd:0.1.0
          command: [profd, --system]
          env:
            # NVML sees every GPU, and the pod reserves none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          securityContext:
            capabilities:
              add: [BPF, PERFMON, SYS_PTRACE]
            appArmorProfile: {type: Unconfined}  # the default forbids reading a host's process
          resources:
            # Eight ranks with layers, and the samplers' whole budget. A diagnosis needs more, briefly.
            requests: {cpu: 100m, memory: 300Mi}
          readinessProbe:
            exec:
              command: [profctl, status]
            periodSeconds: 60
            timeoutSeconds: 15
          volumeMounts:
            - {name: socket, mountPath: /run/profd}
            - {name: traces, mountPath: /var/lib/profd}
      volumes:
        - name: socket
          hostPath: {path: /run/profd, type: DirectoryOrCreate}
        - name: traces
          hostPath: {path: /var/lib/profd, type: DirectoryOrCreate}
