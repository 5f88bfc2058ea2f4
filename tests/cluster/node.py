"""A one-node Kubernetes, as the first process of fresh namespaces. When it ends, so does all that it started.

`python node.py STATE_FOLDER`; local.py starts it.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

if IPV6 := bool(os.environ.get("CLUSTER_IPV6")):
    ADDRESS, PODS, SERVICES, ANYWHERE = "fd00:200::1", "fd00:201::/112", "fd00:202::/112", "::/0"
else:
    ADDRESS, PODS, SERVICES, ANYWHERE = "10.200.0.1", "10.201.0.0/24", "10.202.0.0/24", "0.0.0.0/0"
PAUSE_IMAGE = "localhost/kvbaton-pause:test"
RESTART_SECONDS = 10
# The kubelet insists on these. They belong to the whole host, so it is shown private copies.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def sh(line):
    subprocess.run(line.split(), check=True)


def isolate():
    cgroups = [line.split() for line in Path("/proc/mounts").read_text().splitlines() if " cgroup" in line]
    sh("hostname node")
    sh("mount -t sysfs sysfs /sys")
    sh("mount -t tmpfs tmpfs /sys/fs/cgroup")
    for _, path, kind, options, *_ in cgroups:
        os.makedirs(path, exist_ok=True)
        sh(f"mount -t {kind} -o {options} cgroup {path}")
    if Path("/sys/fs/cgroup/cgroup.procs").exists():  # version 2 wants processes in leaves only
        os.mkdir("/sys/fs/cgroup/init")
        Path("/sys/fs/cgroup/init/cgroup.procs").write_text("0")
    for path in ("/run", "/var/log", "/var/lib"):
        sh(f"mount -t tmpfs tmpfs {path}")
    for name, value in SYSCTLS.items():
        copy = Path("/run", name.replace("/", "."))
        copy.write_text(f"{value}\n")
        sh(f"mount --bind -o ro {copy} /proc/sys/{name}")
    sh("mount --make-rshared /")
    # Both ends stay in here. The default route is only so that Service addresses have one.
    sh("ip link add node0 type veth peer node1")
    sh(f"ip address add {ADDRESS}/{'64 nodad' if IPV6 else 24} dev node0")
    for link in ("lo", "node0", "node1"):
        sh(f"ip link set {link} up")
    sh(f"ip route add {ANYWHERE} dev node0")
    for name in ("ipv4/ip_forward", "ipv6/conf/all/forwarding")[: 1 + IPV6]:
        Path("/proc/sys/net", name).write_text("1")  # of this network namespace


def configure(state):
    common = f"--cert-dir {state}/pki --apiserver-advertise-address {ADDRESS} --kubernetes-version 1.34.0"
    sh(f"kubeadm init phase certs all {common} --service-cidr {SERVICES}")
    sh(f"kubeadm init phase kubeconfig super-admin {common} --kubeconfig-dir {state}")
    os.mkdir("cni")
    ipam = {"type": "host-local", "subnet": PODS, "routes": [{"dst": ANYWHERE}]}
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}
    Path("cni/pods.conflist").write_text(json.dumps(network))
    Path("containerd.toml").write_text(f"""
        version = 2
        root = "{state}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{state}/cni"}}
    """)
    Path("Corefile").write_text(
        f".:53 {{\n kubernetes cluster.local {{\n  kubeconfig {state}/super-admin.conf\n }}\n}}\n"
    )
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{state}/pki/ca.crt"}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": f"{state}/volume-plugins",
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        # The disk is the host's, however full, and no image could be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    Path("kubelet.json").write_text(json.dumps(kubelet))


def programs(state):
    pki, config = f"{state}/pki", f"--kubeconfig={state}/super-admin.conf"
    return [
        "containerd --config=containerd.toml",
        "etcd --data-dir=/var/lib/etcd",
        f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS}
            --service-cluster-ip-range={SERVICES} --authorization-mode=RBAC --client-ca-file={pki}/ca.crt
            --tls-cert-file={pki}/apiserver.crt --tls-private-key-file={pki}/apiserver.key
            --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={pki}/sa.pub
            --service-account-signing-key-file={pki}/sa.key --kubelet-preferred-address-types=InternalIP
            --kubelet-client-certificate={pki}/apiserver-kubelet-client.crt
            --kubelet-client-key={pki}/apiserver-kubelet-client.key
            --requestheader-client-ca-file={pki}/front-proxy-ca.crt --requestheader-allowed-names=front-proxy-client
            --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group
            --requestheader-extra-headers-prefix=X-Remote-Extra-
            --proxy-client-cert-file={pki}/front-proxy-client.crt
            --proxy-client-key-file={pki}/front-proxy-client.key""",
        # With the usual grace period, an API server outage can end with the only node taken out of every Service.
        f"""kube-controller-manager {config} --leader-elect=false --secure-port=0 --root-ca-file={pki}/ca.crt
            --use-service-account-credentials --flex-volume-plugin-dir={state}/volume-plugins
            --node-monitor-grace-period=10m""",
        f"kube-scheduler {config} --leader-elect=false --secure-port=0",
        f"kubelet {config} --config=kubelet.json --root-dir={state}/kubelet --node-ip={ADDRESS}",
        f"""kube-proxy {config} --proxy-mode=nftables --cluster-cidr={PODS} --oom-score-adj=0
            --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0""",
        "coredns -conf=Corefile",
    ]


def supervise(lines):
    running = {}

    def start(line):
        name, *arguments = line.split()
        with open(f"{name}.log", "a") as log:
            actions = [(os.POSIX_SPAWN_DUP2, log.fileno(), each) for each in (1, 2)]
            pid = os.posix_spawn(shutil.which(name), [name, *arguments], os.environ, file_actions=actions)
        Path(f"{name}.pid").write_text(str(pid))
        running[pid] = line

    for line in lines:
        start(line)
    while True:
        if line := running.pop(
            os.wait()[0], None
        ):  # the others are orphans, which the first process must reap
            time.sleep(RESTART_SECONDS)
            start(line)


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("this changes mounts and routes, so it runs only in the namespaces that local.py makes")
    os.chdir(sys.argv[1])
    isolate()
    configure(sys.argv[1])
    supervise(programs(sys.argv[1]))
