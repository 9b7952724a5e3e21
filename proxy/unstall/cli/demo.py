"""`unstall demo`"""

import typer


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo() -> None:
    """Show a hang, then the same request rescued. Needs no key and no network."""
    import asyncio
    import logging
    import os
    import tempfile
    from pathlib import Path

    from unstall import app
    from unstall.rehearsal.demo import REMOTE_HOST, NotAsShown, Stage
    from unstall.rehearsal.forwarder import forwarding
    from unstall.settings.model import Settings
    from unstall.settings.values import Address

    async def show(stage: Stage, home: Path) -> None:
        await stage.hang()
        free = Address("127.0.0.1", 0)
        async with forwarding(stage.provider) as forwarder:
            settings = Settings(
                home=home,
                listen=free,
                admin=free,
                guard_host=(REMOTE_HOST,),
                upstream_proxy=forwarder,
                upstream_ca=stage.provider.ca_file,
            )
            async with app.running(settings, stage.on_record) as running:
                await stage.rescue(f"http://{running.proxy}", running.authority.cert)

    # The user's proxy, CA and notification variables must not reach the demo's proxy.
    for name in list(os.environ):
        if name not in ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "TMPDIR", "PATH"):
            del os.environ[name]
    # The stage tells of the stall in its own words.
    logging.getLogger("unstall").setLevel(logging.ERROR)
    stage = Stage()
    try:
        with stage.provider, tempfile.TemporaryDirectory(prefix="unstall-demo-") as home:
            asyncio.run(show(stage, Path(home)))
    except* NotAsShown as failures:
        typer.echo(f"unstall: the demo failed: {failures.exceptions[0]}", err=True)
        raise SystemExit(1) from None
