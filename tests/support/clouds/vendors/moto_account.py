"""One AWS account inside moto, called without a socket. Importing this takes over a second."""

import functools
import os
import secrets
import threading
from datetime import datetime

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"  # they take seconds for each region

from moto.ec2.models import ec2_backends
from moto.ec2.models.amis import Ami
from moto.moto_server.werkzeug_app import create_backend_app

IMAGE_GB = 75
AMAZON, STRANGER = "898082745236", "111122223333"
BASE = "Base OSS Nvidia Driver GPU AMI"
#: Name, architecture and owner. Anybody can publish an image under Amazon's name.
IMAGES = [
    (f"Deep Learning {BASE} (Ubuntu 24.04) 20260901", "x86_64", AMAZON),
    (f"Deep Learning {BASE} (Ubuntu 24.04) 20261120", "x86_64", AMAZON),
    (f"Deep Learning {BASE} (Ubuntu 22.04) 20261118", "x86_64", AMAZON),
    (f"Deep Learning ARM64 {BASE} (Ubuntu 24.04) 20261120", "arm64", AMAZON),
    (f"Deep Learning ARM64 {BASE} (Ubuntu 22.04) 20261118", "arm64", AMAZON),
    ("Deep Learning OSS Nvidia Driver AMI GPU PyTorch 2.8 (Ubuntu 24.04) 20251101", "x86_64", AMAZON),
    ("Deep Learning ARM64 AMI OSS Nvidia Driver GPU PyTorch 2.12 (Ubuntu 24.04) 20260724", "arm64", AMAZON),
    ("Deep Learning OSS Nvidia Driver AMI GPU TensorFlow 2.18 (Ubuntu 22.04) 20260801", "x86_64", AMAZON),
    (f"Deep Learning {BASE} (Ubuntu 24.04) 20261201", "x86_64", STRANGER),
]
_app = functools.cache(create_backend_app)
_lock = threading.Lock()  # moto's state is shared by the whole process


class _Image(Ami):
    @property
    def block_device_mappings(self):
        (mapping,) = super().block_device_mappings
        mapping["Ebs"] |= {"VolumeSize": IMAGE_GB, "VolumeType": "gp3", "DeleteOnTermination": True}
        return [mapping]


class Account:
    def __init__(self):
        self.id = str(10**11 + secrets.randbelow(9 * 10**11))
        self.regions = {}

    def region(self, name):
        """moto's records for a region."""
        with _lock:
            if name not in self.regions:
                self.regions[name] = backend = ec2_backends[self.id][name]
                for image_name, architecture, owner in IMAGES:
                    image = _Image(
                        backend,
                        f"ami-0{secrets.token_hex(8)}",
                        name=image_name,
                        owner_id=owner,
                        owner_alias="amazon" if owner == AMAZON else None,
                        public=True,
                        architecture=architecture,
                        virtualization_type="hvm",
                        root_device_type="ebs",
                        creation_date=datetime.strptime(image_name[-8:], "%Y%m%d"),
                        region_name=f"{name}a",
                    )
                    backend.amis[image.id] = image
            return self.regions[name]

    def call(self, service, region, form):
        """The status and the body of moto's answer."""
        self.region(region)
        scope = f"AKIASIMULATED/20260101/{region}/{service}/aws4_request"
        headers = {"x-moto-account-id": self.id, "Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, Signature=0"}
        with _lock:
            response = _app(service).test_client().post("/", data={"Version": "2016-11-15"} | form, headers=headers)
        return response.status_code, response.data

    def close(self):
        with _lock:
            ec2_backends.pop(self.id, None)
