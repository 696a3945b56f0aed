"""A real Kubernetes control plane on loopback."""

import json
import ssl
import subprocess

import httpx

from tests.support import web
from tests.support.sshd import free_port

from .daemons import TOOLS, Daemons

PROGRAMS = TOOLS / "kubernetes" / "bin"
#: By user, its token.
TOKENS = {"admin": "admin-token", "researcher": "researchers-token"}
RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "get", "watch", "delete"]},
    {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create", "get"]},
    {"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["get"]},
]


class Kubernetes(Daemons):
    def start(self):
        root, port = self.root, free_port()
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.server, self.certificate = f"https://127.0.0.1:{port}", root / "certificates" / "apiserver.crt"
        # One key signs the service accounts' tokens, and lets the API server into the kubelet.
        new_key = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=apiserver -keyout signing.key -out client.crt"
        subprocess.run(new_key.split(), cwd=root, check=True, capture_output=True)
        (root / "tokens.csv").write_text(
            f"{TOKENS['admin']},admin,1,system:masters\n{TOKENS['researcher']},researcher,2\n"
        )
        urls = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peers}
        self.serve("etcd", **urls, data_dir=root / "etcd", unsafe_no_fsync=True)
        self.serve(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=root / "certificates",
            token_auth_file=root / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://localhost",
            service_account_key_file=root / "signing.key",
            service_account_signing_key_file=root / "signing.key",
            service_cluster_ip_range="10.96.0.0/24",
            kubelet_client_certificate=root / "client.crt",
            kubelet_client_key=root / "signing.key",
            kubelet_preferred_address_types="Hostname",
        )
        self.until(self._is_ready)
        self.admin_config = self.kubeconfig(root / "admin.yaml", "default", user="admin")
        quiet = {"kubeconfig": self.admin_config, "leader_elect": False, "secure_port": 0}
        self.serve("kube-scheduler", **quiet)
        controllers = "serviceaccount,resourcequota,persistentvolume-binder,pvc-protection"
        self.serve("kube-controller-manager", **quiet, controllers=controllers, flex_volume_plugin_dir=root / "flex")

    def serve(self, program, **flags):
        self.spawn(
            program, PROGRAMS / program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
        )

    def kubeconfig(self, path, namespace, *, user="researcher", context="lab", login=None, server=None):
        cluster = {"server": server or self.server, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": context,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": login or {"token": TOKENS[user]}}],
            "contexts": [{"name": context, "context": {"cluster": "test", "user": user, "namespace": namespace}}],
        }
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(config))
        return path

    def call(self, method, path, body=None, *, check=True):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._http.request(method, path, content=body and json.dumps(body), headers={"Content-Type": kind})
        assert reply.is_success or not check, reply.text
        return reply.json() if reply.is_success else None

    def add_namespace(self, name, rules=RULES):
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        rbac, named = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{name}", {"metadata": {"name": "researcher"}}
        self.call("POST", f"{rbac}/roles", {**named, "rules": rules})
        binding = {
            "subjects": [{"kind": "User", "name": "researcher"}],
            "roleRef": {"kind": "Role", "name": "researcher"},
        }
        self.call("POST", f"{rbac}/rolebindings", named | binding)
        self.until(lambda: self.call("GET", f"/api/v1/namespaces/{name}/serviceaccounts/default", check=False))
        return Namespace(self, name)

    def _is_ready(self):
        try:
            trust = ssl.create_default_context(cafile=self.certificate)
            trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
            headers = {"Authorization": f"Bearer {TOKENS['admin']}"}
            self._http = web.client(base_url=self.server, verify=trust, headers=headers)
            return self._http.get("/readyz").is_success
        except (OSError, httpx.TransportError):
            return False


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name, self.path = cluster, name, f"/api/v1/namespaces/{name}"

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.cluster.call("GET", f"{self.path}/pods")["items"]}

    def add(self, kind, name, spec):
        self.cluster.call("POST", f"{self.path}/{kind}", {"metadata": {"name": name}, "spec": spec})

    def limit_gpus(self, count):
        self.add("resourcequotas", "gpus", {"hard": {"requests.nvidia.com/gpu": str(count)}})
        self.cluster.until(lambda: self.cluster.call("GET", f"{self.path}/resourcequotas/gpus")["status"].get("used"))

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.cluster.call("POST", f"{self.path}/pods/{name}/eviction", eviction)

    def add_claim(self, name, folder):
        size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        disk = {**size, "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        self.cluster.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": self.name}, "spec": disk})
        wanted = {"volumeName": self.name, "resources": {"requests": {"storage": "1Gi"}}}
        self.add("persistentvolumeclaims", name, size | wanted)

    def clear(self):
        self.cluster.call("DELETE", f"{self.path}/pods?gracePeriodSeconds=1")
        self.cluster.until(lambda: not self.pods())
