# One daemon on each GPU node. The image needs only Python and leased.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: leased
spec:
  selector:
    matchLabels: {app: leased}
  template:
    metadata:
      labels: {app: leased}
    spec:
      hostPID: true # the driver lists the host's pids, or only those of this namespace
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: leased
          image: your-image-with-leased
          command: [leased, --socket, /run/leased/leased.sock, --state-dir, /var/lib/leased]
          env: # sees every card, and claims none from the device plugin
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"} # it tries sick cards with CUDA
          volumeMounts:
            - {name: socket, mountPath: /run/leased}
            - {name: state, mountPath: /var/lib/leased}
      volumes:
        - name: socket
          hostPath: {path: /run/leased, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/leased, type: DirectoryOrCreate}
