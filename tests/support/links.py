"""The variables by which Kubernetes and Docker describe a container's neighbours."""


def _prefix(name):
    return name.upper().replace("-", "_")


def _of_ports(name, address, ports, protocol):
    host = f"[{address}]" if ":" in address else address
    variables = {f"{_prefix(name)}_PORT": f"{protocol}://{host}:{ports[0]}"}
    for port in ports:
        stem = f"{_prefix(name)}_PORT_{port}_{protocol.upper()}"
        variables[stem] = f"{protocol}://{host}:{port}"
        variables |= {f"{stem}_PROTO": protocol, f"{stem}_PORT": str(port), f"{stem}_ADDR": address}
    return variables


def service_link(name, ports, address="127.0.0.7", protocol="tcp"):
    """What the kubelet sets for a Service. `ports` are by name."""
    numbers, stem = list(ports.values()), f"{_prefix(name)}_SERVICE"
    return {
        f"{stem}_HOST": address,
        f"{stem}_PORT": str(numbers[0]),
        **{f"{stem}_PORT_{_prefix(each)}": str(number) for each, number in ports.items()},
        **_of_ports(name, address, numbers, protocol),
    }


def docker_link(alias, ports, environment):
    """What `docker run --link` sets."""
    return {
        f"{_prefix(alias)}_NAME": f"/web/{alias}",
        **{f"{_prefix(alias)}_ENV_{name}": value for name, value in environment.items()},
        **_of_ports(alias, "127.0.0.7", ports, "tcp"),
    }
