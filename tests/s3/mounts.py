"""FUSE mounts of a local directory, or of a bucket of a local MinIO."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest

SFTP_SERVER = "/usr/lib/openssh/sftp-server"


@contextlib.contextmanager
def mounted(kind, directory, minio):
    if not (shutil.which(kind) and os.path.exists("/dev/fuse")) or (
        kind == "sshfs" and not os.path.exists(SFTP_SERVER)
    ):
        pytest.skip(f"needs FUSE and {kind}")
    behind, point = directory / "behind", directory / "mount"
    behind.mkdir()
    point.mkdir()
    processes = []
    if kind == "bindfs":
        processes.append(subprocess.Popen(["bindfs", "-f", behind, point]))
    elif kind == "sshfs":
        # The two talk SFTP over a pair of sockets, so there is no SSH and no port.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            processes.append(subprocess.Popen([SFTP_SERVER], stdin=theirs, stdout=theirs))
            command = ["sshfs", "-f", "-o", "passive", f":{behind}", point]
            processes.append(subprocess.Popen(command, stdin=ours, stdout=ours))
    else:
        settings = {"PROVIDER": "Minio", "ENDPOINT": minio.endpoint, "ENV_AUTH": "false", "REGION": "us-east-1"}
        settings |= {"ACCESS_KEY_ID": minio.key_id, "SECRET_ACCESS_KEY": minio.secret}
        environment = {f"RCLONE_S3_{name}": value for name, value in settings.items()}
        environment |= {"PATH": os.environ["PATH"], "HOME": str(behind), "AWS_EC2_METADATA_DISABLED": "true"}
        command = ["rclone", "mount", "--quiet", "--vfs-cache-mode", "writes", minio.new_url().replace("s3://", ":s3:")]
        processes.append(subprocess.Popen([*command, point], env=environment))
    try:
        deadline = time.monotonic() + 60
        while not os.path.ismount(point):
            assert processes[-1].poll() is None and time.monotonic() < deadline, f"{kind} did not mount"
            time.sleep(0.05)
        yield point
    finally:
        subprocess.run([shutil.which("fusermount3") or "fusermount", "-uz", point])
        for process in processes:
            process.kill()
            process.wait()
