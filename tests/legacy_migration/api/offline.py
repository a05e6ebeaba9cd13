"""Keeps a process that imports and calls all of Paddle away from the network, and from other programs."""

import sys

_REFUSED = {
    *("socket.bind", "socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"),
    *("socket.gethostbyaddr", "os.exec", "os.posix_spawn", "os.system", "subprocess.Popen"),
}


def stay_offline():
    """Call it after `import paddle`, which starts `grep` and its like to learn about the machine."""

    def refuse(event, _):
        if event in _REFUSED:
            raise PermissionError(f"{event} is refused while Paddle is compared")

    sys.addaudithook(refuse)
