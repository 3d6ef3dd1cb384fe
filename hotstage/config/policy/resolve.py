"""Fills in a policy file's defaults, and checks the rules that span several keys."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotstage.config.policy.document import Place, PolicyError
from hotstage.config.policy.names import ANONYMOUS, fold, suggest
from hotstage.config.policy.sections import (
    TARGETS,
    BatchingSection,
    ClassSection,
    MatchSection,
    ModelSection,
    PolicyFile,
    RouteSection,
    Section,
    SloSection,
    TenantSection,
    WorkersSection,
)
from hotstage.config.policy.types import (
    BATCH,
    INTERACTIVE,
    Batching,
    EmbeddingModel,
    Match,
    Model,
    OnOverload,
    Policy,
    Route,
    Slo,
    Tenant,
    TensorParallel,
    TrafficClass,
    Workers,
    built_in_classes,
)
from hotstage.config.policy.values import AUTO, NONE


def resolve(file: PolicyFile, folder: Path) -> Policy:
    """`folder` holds the file, and any chat template that it names."""
    sections = {name: section or ClassSection() for name, section in (file.classes or {}).items()}
    classes = _classes(sections)
    model, routes = _model(file.model, folder), _routes(file.routes or [], classes, sections)
    _check_has_draft_model(routes, model)
    return Policy(
        model=model,
        classes=classes,
        routes=routes,
        tenants=_tenants(file.tenants or {}, classes),
        workers=_workers(file.workers or WorkersSection()),
        embeddings=EmbeddingModel(**_stated(file.embeddings)) if file.embeddings else None,
        store=file.store,
        max_storage_bytes=file.max_storage or Policy().max_storage_bytes,
        cors_origins=tuple(file.cors.origins) if file.cors else (),
    )


def _stated(section: Section | None) -> dict[str, Any]:
    return {key: value for key, value in section or () if value is not None}


def _check_distinct(names: Iterable[str], place: Place, compare_as: Callable[[str], str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(compare_as(name), name)
        if first != name:
            raise PolicyError((*place, name), f"reads the same as {first}; keep one of them")


def _workers(section: WorkersSection) -> Workers:
    degrees = TensorParallel(**_stated(section.tensor_parallel))
    return replace(Workers(**_stated(section)), tensor_parallel=degrees)


def _model(section: ModelSection | None, folder: Path) -> Model:
    model = Model(**_stated(section))
    template = model.chat_template
    if template is None or "{{" in template or "{%" in template:
        return model
    try:
        source = (folder / Path(template).expanduser()).read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:  # The last is for an unknown ~user.
        cure = "Give a UTF-8 file, or the Jinja template itself."
        message = f"cannot read {template} ({error}). {cure}"
        raise PolicyError(("model", "chat_template"), message) from None
    return replace(model, chat_template=source)


def _classes(sections: dict[str, ClassSection]) -> dict[str, TrafficClass]:
    _check_distinct(sections, ("classes",), fold)
    classes = built_in_classes()
    for name, section in sections.items():
        classes[name] = _class(name, section, classes.get(name, TrafficClass()))
    classes[BATCH] = classes.pop(BATCH)  # The least urgent, whatever the file's order.

    shares = {name: each.min_share for name, each in classes.items() if each.min_share}
    if round(sum(shares.values()), 9) >= 1:
        last = [name for name, section in sections.items() if section.min_share][-1]
        terms = ", ".join(f"{name} {share:g}" for name, share in shares.items())
        message = f"the classes' shares must add up to less than 1, but are {terms}"
        raise PolicyError(("classes", last, "min_share"), message)
    return classes


def _class(name: str, section: ClassSection, default: TrafficClass) -> TrafficClass:
    place = ("classes", name)
    _check_demotion(section.on_overload, name, place)
    slo = default.slo if section.slo is None else _slo(section.slo, Slo(), place)
    return TrafficClass(
        slo=slo,
        batching=_batching(section.batching, default.batching),
        min_share=default.min_share if section.min_share is None else section.min_share,
        max_requests=section.max_requests or default.max_requests,
        on_overload=section.on_overload or _default_on_overload(slo, section.slo),
    )


def _batching(section: BatchingSection | None, default: Batching) -> Batching:
    limits: dict[str, Any] = {}
    for key, value in _stated(section).items():
        field = "max_wait_s" if key == "max_wait" else key
        limits[field] = None if value == AUTO else value
    return replace(default, **limits)


def _slo(section: SloSection, inherited: Slo, owner: Place) -> Slo:
    stated = _stated(section)
    if section.ttft == NONE:
        stated.setdefault("ttft_per_1k_tokens", NONE)

    changes: dict[str, Any] = {}
    for key, value in stated.items():
        field = f"{key}_s" if key in TARGETS else key
        changes[field] = getattr(Slo(), field) if value == NONE else value
    slo = replace(inherited, **changes)

    if slo.ttft_per_1k_tokens_s and math.isinf(slo.ttft_s):
        raise PolicyError((*owner, "slo", "ttft_per_1k_tokens"), "is added to ttft; set ttft too")
    return slo


def _default_on_overload(slo: Slo, stated: SloSection | None) -> OnOverload:
    """Built-in targets steer the scheduler, but only the operator's own refuse anybody."""
    has_targets = slo != Slo(percentile=slo.percentile)
    return "refuse" if stated is not None and has_targets else "queue"


def _check_demotion(on_overload: OnOverload | None, class_name: str, owner: Place) -> None:
    if on_overload == "demote" and class_name == BATCH:
        message = "demote sends requests to the batch class, where these are; use refuse or queue"
        raise PolicyError((*owner, "on_overload"), message)


def _routes(
    sections: list[RouteSection],
    classes: dict[str, TrafficClass],
    class_sections: dict[str, ClassSection],
) -> tuple[Route, ...]:
    routes: list[Route] = []
    for index, section in enumerate(sections):
        place = ("routes", index)
        class_name = _find_class(section.traffic_class or INTERACTIVE, classes, (*place, "class"))
        class_section = class_sections.get(class_name, ClassSection())
        route = _route(section, class_name, classes[class_name].slo, class_section, place)
        _check_route_fits(route, routes, classes, place)
        routes.append(route)
    return tuple(routes)


def _find_class(typed: str, names: Iterable[str], place: Place) -> str:
    spellings = {fold(name): name for name in names}
    if fold(typed) not in spellings:
        cure = suggest(typed, spellings.values(), plural="classes")
        raise PolicyError(place, f"unknown class {typed}; {cure}")
    return spellings[fold(typed)]


def _route(
    section: RouteSection,
    class_name: str,
    class_slo: Slo,
    class_section: ClassSection,
    place: Place,
) -> Route:
    _check_demotion(section.on_overload, class_name, place)
    slo = class_slo if section.slo is None else _slo(section.slo, class_slo, place)
    on_overload = section.on_overload or class_section.on_overload
    return Route(
        name=section.name,
        match=None if section.match is None else _match(section.match, (*place, "match")),
        traffic_class=class_name,
        slo=slo,
        max_output_tokens=section.max_output_tokens,
        speculation=section.speculation or "none",
        on_overload=on_overload or _default_on_overload(slo, section.slo or class_section.slo),
    )


def _check_route_fits(
    route: Route, earlier: list[Route], class_names: Iterable[str], place: Place
) -> None:
    if fold(route.name) in map(fold, class_names):
        message = f"{route.name} is a class, which has a route of its own name; choose another"
        raise PolicyError((*place, "name"), message)
    for other in earlier:
        if fold(other.name) == fold(route.name):
            message = f"an earlier route is named {other.name}; choose another name"
            raise PolicyError((*place, "name"), message)
        if route.match is not None and other.match == Match():
            message = f"can never match, as {other.name} matches all; move it above {other.name}"
            raise PolicyError((*place, "match"), message)


def _check_has_draft_model(routes: tuple[Route, ...], model: Model) -> None:
    for index, route in enumerate(routes):
        if route.speculation == "draft" and model.draft is None:
            message = "needs a draft model; set model.draft, or write lookup"
            raise PolicyError(("routes", index, "speculation"), message)


def _match(section: MatchSection, place: Place) -> Match:
    _check_distinct(section.header, (*place, "header"), str.lower)
    if section.min_prompt_tokens > (section.max_prompt_tokens or math.inf):
        message = "is less than min_prompt_tokens, so no prompt can match"
        raise PolicyError((*place, "max_prompt_tokens"), message)
    return Match(
        endpoints=section.endpoint,
        headers={name.lower(): wanted for name, wanted in section.header.items()},
        key_digests=section.api_key,
        tenants=tuple(name.lower() for name in section.tenant),
        service_tiers=section.service_tier,
        stream=section.stream,
        min_prompt_tokens=section.min_prompt_tokens,
        max_prompt_tokens=section.max_prompt_tokens,
    )


def _tenants(
    sections: dict[str, TenantSection | None], class_names: Iterable[str]
) -> dict[str, Tenant]:
    _check_distinct(sections, ("tenants",), str.lower)
    tenants = {}
    owners: dict[str, str] = {}
    for name, section in sections.items():
        section = section or TenantSection()
        place = ("tenants", name, "api_keys")
        digests = section.api_keys or ()
        if digests and name.lower() == ANONYMOUS:
            raise PolicyError(place, f"{ANONYMOUS} is the tenant of callers with no key; rename it")
        for index, digest in enumerate(digests):
            if owners.setdefault(digest, name) != name:
                message = f"this key is also {owners[digest]}'s; a key belongs to one tenant"
                raise PolicyError((*place, index), message)
        cap = section.max_class or INTERACTIVE
        tenants[name.lower()] = Tenant(
            weight=section.weight or Tenant().weight,
            key_digests=digests,
            max_class=_find_class(cap, class_names, ("tenants", name, "max_class")),
            tokens_per_minute=section.tokens_per_minute,
            max_storage_bytes=section.max_storage,
        )
    return tenants
