from functools import partial
from itertools import islice
from typing import Annotated, Any

from typer import Exit, Option

from procs.cli.options import DatabaseUrl, DryRun, Json, TypeArgument, Yes, named_or_all, settings_for
from procs.cli.output import confirm, print_json, progress_bars, say
from procs.runtime.units import counted
lazy from db import schema
lazy from db.imports import pruning
lazy from db.imports.pruning import Plan
lazy from procs.runtime.database import open_database

_EXAMPLES = 10


def prune(
    type_name: TypeArgument = None,
    yes: Yes = False,
    force: Annotated[bool, Option("--force", help="Allow more than 2 % of a table to go.")] = False,
    database: DatabaseUrl = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Remove the entities that the last whole dump lacked.

    Exits with 1 if it refuses for some type, or if PostgreSQL keeps an entity.

    Example: brainztableinator prune artists --yes
    """
    results: dict[str, dict[str, Any]] = {}
    with open_database(settings_for(database)) as opened:
        with opened.reading() as connection:
            stored = {each.name: each for each in schema.stored_types(connection)}
        plans = [pruning.plan(opened, each, force=force) for each in named_or_all(type_name, stored)]
        for plan in plans:
            examples = dict(islice(pruning.names(opened, plan), _EXAMPLES))
            _describe(plan, examples, as_json=as_json)
            results[plan.data_type.name] = {
                "import_id": plan.whole and plan.whole.id,
                "vanished": plan.vanished if plan.whole else None,
                "removed": 0,
                "refusal": plan.refusal,
                "examples": examples,
                **({"entities": dict(pruning.names(opened, plan))} if dry_run and as_json else {}),
            }

        approved = [] if dry_run else [plan for plan in plans if plan.has_work]
        if (total := sum(plan.vanished for plan in approved)) and not yes:
            confirm(f"Remove {counted(total, 'entities')}?")
        with progress_bars() as bars:
            for plan in approved:
                name = plan.data_type.name
                task = bars.add_task(name, total=plan.vanished, detail="")
                outcome = pruning.remove(opened, plan, partial(bars.advance, task))
                results[name] |= {"removed": outcome.removed, "kept": outcome.kept}
                if outcome.problem:
                    say(f"{name}: {outcome.problem}", "yellow", stderr=as_json)
        if approved:
            removed = sum(each["removed"] for each in results.values())
            say(f"Removed {counted(removed, 'entities')}.", stderr=as_json)

    if as_json:
        print_json(results)
    raise Exit(1 if any(each["refusal"] or each.get("kept") for each in results.values()) else 0)


def _describe(plan: Plan, examples: dict[str, str], *, as_json: bool) -> None:
    name = plan.data_type.name
    if plan.refusal:
        say(f"{name}: refused: {plan.refusal}", "yellow", stderr=as_json)
    elif plan.whole:
        say(f"{name}: {plan.vanished:,} of {plan.rows:,} would go, by {plan.whole.title}", stderr=as_json)
    for mbid, entity_name in examples.items():
        say(f"  {mbid}  {entity_name[:80]}", stderr=as_json)
