# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# One node of Kubernetes: etcd, the API server and a kubelet. Pods name the node, for there is no scheduler.

NODE_ADDRESS=10.76.0.1

# The kubelet sets these for the whole machine unless it finds them as it wants them.
pretend_sysctls() {
    local setting
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"$state/sysctl.${setting##*/}"
        mount --bind "$state/sysctl.${setting##*/}" "/proc/sys/${setting%=*}"
    done
}

prepare_node() {
    local directory hierarchy file
    ln -s "$kubernetes_programs"/{etcd,kube-apiserver,kubelet,kubectl} /run/engines/bin/
    for directory in /var/lib /var/log /usr/local; do shadow "$directory"; done
    mkdir "$state/kubelet" "$state/cni"
    mount --mkdir --bind "$state/kubelet" /var/lib/kubelet
    mount --make-rshared /
    ip link add node type veth peer name node-peer
    ip address add "$NODE_ADDRESS/24" dev node
    ip link set node up
    ip link set node-peer up
    cat >"$state/cni/10-pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "pods", "isGateway": true,
   "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
    for hierarchy in "${hierarchies[@]}"; do
        mkdir -p "$hierarchy$cgroup"
        for file in cpuset.cpus cpuset.mems; do
            [ ! -f "$hierarchy/$file" ] || cat "$hierarchy/$file" >"$hierarchy$cgroup/$file"
        done
    done
}

start_control_plane() {
    export KUBECONFIG=$state/kubeconfig KUBECACHEDIR=$state/kubecache
    cat >"$KUBECONFIG" <<END
{apiVersion: v1, kind: Config, current-context: test, contexts: [{name: test, context: {cluster: test, user: test}}],
 clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}],
 users: [{name: test, user: {token: test}}]}
END
    echo 'test,test,1,system:masters' >"$state/tokens"
    openssl ecparam -genkey -name prime256v1 -noout -out "$state/accounts.key"
    start_daemon etcd --unsafe-no-fsync --data-dir "$state/etcd" --log-level error
    start_daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$state/certificates" \
        --bind-address 127.0.0.1 --advertise-address "$NODE_ADDRESS" --service-cluster-ip-range 10.75.0.0/24 \
        --service-account-{key-file,signing-key-file}="$state/accounts.key" --service-account-issuer test \
        --allow-privileged --token-auth-file "$state/tokens" --authorization-mode AlwaysAllow --enable-priority-and-fairness=false \
        --disable-admission-plugins ServiceAccount,TaintNodesByCondition --kubelet-preferred-address-types InternalIP
}

start_kubelet() {
    cat >"$state/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
cgroupRoot: $cgroup
imageServiceEndpoint: "${image_service:-}"
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
syncFrequency: 10s
runtimeRequestTimeout: 10m
END
    start_daemon kubelet --config "$state/kubelet.yaml" --kubeconfig "$KUBECONFIG" --hostname-override node \
        --node-ip "$NODE_ADDRESS" --node-labels pvisor=true
}

start_kubernetes() {
    local PATH=/run/engines/bin:$PATH
    export TEST_NODE_ADDRESS=$NODE_ADDRESS TEST_DAEMON_LOGS=$state
    prepare_node
    start_control_plane
    start_containerd
    await_daemon kube-apiserver kubectl get namespace default
    pretend_sysctls
    start_kubelet
    kubectl create --validate=false -f "$REPO/integration/kubernetes/runtime-class.yaml" >/dev/null
    await_daemon kubelet kubectl wait --for=condition=Ready node/node
}
