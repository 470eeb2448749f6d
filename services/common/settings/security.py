"""Who may call the router, and who may call the services behind it."""

from dataclasses import dataclass

from trunkline.common.settings.option import SERVICES, option


@dataclass(frozen=True, kw_only=True)
class SecuritySettings:
    api_key: str | None = option(
        None, "The key that HTTP clients must send.", secret=True, is_key=True, services=("router",)
    )
    admin_api_key: str | None = option(
        None,
        "The key for weight updates, flushing, aborting and profiling. `SGLANG_ADMIN_API_KEY` is read too.",
        secret=True,
        is_key=True,
        other_variables=("SGLANG_ADMIN_API_KEY",),
        services=("router",),
    )
    trainer_port: int | None = option(
        None,
        "A second HTTP port, for trainers that send no key, such as slime. On it every route is open, weight updates "
        "included.",
        minimum=1,
        maximum=65535,
        services=("router",),
    )
    trainer_host: str = option(
        "127.0.0.1", "The address of `--trainer-port`. It does not follow `--host`.", services=("router",)
    )
    allowed_origins: str | None = option(
        None,
        "The web pages that may call the API, with CORS: origins such as `https://chat.example.com` with commas "
        "between them, or `*`.",
        services=("router",),
    )
    grpc_secret: str | None = option(
        None,
        "A secret that every gRPC call between the services must carry.",
        secret=True,
        is_key=True,
        services=SERVICES,
    )
    grpc_tls_cert: str | None = option(
        None, "A PEM certificate chain. With it, gRPC between the services uses mutual TLS.", services=SERVICES
    )
    grpc_tls_key: str | None = option(None, "The PEM private key of that certificate.", services=SERVICES)
    grpc_tls_ca: str | None = option(
        None, "The PEM CA certificates that verify other services. By default `--grpc-tls-cert`.", services=SERVICES
    )
    grpc_tls_name: str = option(
        "trunkline", "The DNS name that every service's certificate holds, whatever its address.", services=SERVICES
    )
