from typing import Annotated

from typer import Exit, Option

from procs.cli.options import DryRun, Json, TypeArgument, Yes, named_or_all
from procs.cli.output import confirm, print_json, progress_bars, say
from procs.settings import load_settings


def prune(
    type_name: TypeArgument = None,
    yes: Yes = False,
    force: Annotated[bool, Option("--force", help="Allow more than 2 % of a table to go.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Remove entities that the last complete import lacked.

    Exits with 1 if it refuses for some type.

    Example: brainztableinator prune artists --yes
    """
    from db import prune as pruning
    from procs.database import open_database

    data_types = named_or_all(type_name)
    with open_database(load_settings()) as database:
        plans = {each.name: pruning.plan(database, each, force=force) for each in data_types}
        for name, plan in plans.items():
            verdict = (
                f"refused: {plan.refusal}" if plan.refusal else f"{plan.vanished:,} of {plan.rows:,} would go"
            )
            say(f"{name}: {verdict}", "yellow" if plan.refusal else None, stderr=as_json)
            for mbid, entity_name in plan.examples:
                say(f"  {mbid}  {entity_name[:80]}", stderr=as_json)

        removed = dict.fromkeys(plans, 0)
        approved = {name: plan for name, plan in plans.items() if plan.vanished and not plan.refusal}
        if approved and not dry_run:
            if not yes:
                confirm(f"Remove {sum(plan.vanished for plan in approved.values()):,} entities?")
            with progress_bars() as bars:
                for name, plan in approved.items():
                    task = bars.add_task(name, total=plan.vanished, detail="")
                    for gone in pruning.remove(database, plan):
                        removed[name] += gone
                        bars.advance(task, gone)
            say(f"Removed {sum(removed.values()):,} entities.", stderr=as_json)

    if as_json:
        print_json(
            {
                name: {
                    "vanished": plan.vanished if plan.import_id else None,
                    "removed": removed[name],
                    "refusal": plan.refusal,
                    "examples": dict(plan.examples),
                }
                for name, plan in plans.items()
            }
        )
    raise Exit(1 if any(plan.refusal for plan in plans.values()) else 0)
