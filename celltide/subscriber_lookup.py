"""Many subscribers' published results as one data frame, in a fixed number of store reads per chunk."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from celltide.errors import NoDataYet
from celltide.layout import demographics, features, opt_outs, routines, subscriber_rows
from celltide.layout.erasure import find_erased
from celltide.namespace import Namespace
from celltide.privacy.audit import write_audit_entry
from celltide.privacy.identifiers import normalize_identifier, unwrap_phone_number
from celltide.privacy.pseudonyms import format_pseudonym, parse_pseudonym
from celltide.reader import SnapshotReader

MAX_PSEUDONYMS_PER_AUDIT_ENTRY = 1000
_FEATURES_DTYPE = np.dtype(
    [("calls", "<u4", 6), ("seconds", "<u8", 6), ("rest", "<u4", 15), ("bytes", "<u8", 1)]
)


def look_up_subscribers(reader: SnapshotReader, identifiers: Sequence[str], who: str | None) -> pl.DataFrame:
    """Return a row from `reader` for each of `identifiers`, in order, and audit them under `who`."""
    snapshot = reader.read_snapshot()
    if not snapshot.stream_time_s:
        raise NoDataYet("No record has been read yet. Run `celltide ingest` or a worker.")
    namespace = snapshot.namespace
    pseudonyms, feature_rows, is_known = _resolve_identifiers(namespace, identifiers)
    subscribers = list(map(format_pseudonym, pseudonyms.tolist()))
    for start in range(0, len(subscribers), MAX_PSEUDONYMS_PER_AUDIT_ENTRY):
        subject = " ".join(subscribers[start : start + MAX_PSEUDONYMS_PER_AUDIT_ENTRY])
        write_audit_entry(namespace, "profiles", subject, who)
    is_known &= ~np.isin(pseudonyms, np.fromiter(find_erased(namespace, pseudonyms.tolist()), np.uint64))
    opted_out = np.fromiter(opt_outs.find_opted_out(namespace, pseudonyms.tolist()), np.uint64)
    counts = [
        column.astype(np.int64) for name in feature_rows.dtype.names or () for column in feature_rows[name].T
    ]
    feature_columns = dict(zip(features.FEATURE_NAMES, features.expand_features(counts), strict=True))
    attributes = build_attribute_frame(
        demographics.read_rows(namespace, pseudonyms), *routines.read_compact_rows(namespace, pseudonyms)
    )
    known, is_opted_out = pl.Series(is_known), pl.Series(np.isin(pseudonyms, opted_out))
    return pl.DataFrame(
        {"id": identifiers, "subscriber": subscribers}, {"id": pl.String, "subscriber": pl.String}
    ).with_columns(
        known.alias("known"),
        (known & is_opted_out).alias("opted_out"),
        *attributes.select(pl.when(known & ~is_opted_out).then(pl.all()).name.keep()),
        *pl.DataFrame(feature_columns | {"bytes": counts[-1]}).select(
            pl.when(known).then(pl.all()).name.keep()
        ),
    )


def build_attribute_frame(
    predictions: np.ndarray, routine_rows: np.ndarray, cell_names: list[str]
) -> pl.DataFrame:
    """Return the age, gender, routine, home and work, with confidences, of parallel stored rows.

    `predictions` and `routine_rows` come from the layouts' `read_rows`, and `cell_names` names the cell ids.
    """
    columns = {}
    for name, classes in demographics.CLASSES.items():
        attribute = predictions[name]
        answer = np.where(attribute["basis"] > 0, attribute["answer"], -1)
        probability = attribute["probabilities"][np.arange(len(answer)), answer].astype(float).round(6)
        columns["age_group" if name == "age" else name] = gather_names(classes, answer)
        columns[f"{name}_confidence"] = pl.Series(np.where(answer < 0, np.nan, probability), nan_to_null=True)
    columns["routine"] = gather_names(routines.GROUPS, routine_rows["group"])
    for role, confidence in zip(("home", "work"), routine_rows["confidence"].T, strict=True):
        columns[role] = gather_names(cell_names, routine_rows[role])
        is_present = (routine_rows[role] >= 0) & (confidence > 0)
        columns[f"{role}_confidence"] = pl.Series(
            np.where(is_present, (confidence / 255).round(3), np.nan), nan_to_null=True
        )
    return pl.DataFrame(columns)


def gather_names(names: Sequence[str | None], indices: np.ndarray) -> pl.Series:
    """Return the entries of `names` at `indices` (n,), and null for an index out of range."""
    valid_indices = np.where(indices < len(names), indices.astype(np.int64), -1)
    return pl.Series([*names, None], dtype=pl.String).gather(valid_indices)


def _resolve_identifiers(
    namespace: Namespace, identifiers: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pseudonyms of `identifiers`, their feature rows, and which are known.

    Each form is tried only for those that are still unknown. Parsing a phone number takes longer than reading
    its row, so the forms that need no parser come first.
    """
    country, secret = namespace.settings.country, namespace.secret
    texts = [identifier.strip() for identifier in identifiers]
    pseudonyms = secret.compute_pseudonyms(texts)
    rows, is_known = np.zeros(len(texts), _FEATURES_DTYPE), np.zeros(len(texts), bool)

    def read_candidates(indices: np.ndarray, candidates: np.ndarray) -> None:
        stored = subscriber_rows.read_rows(namespace, features.KEY, candidates, _FEATURES_DTYPE)
        is_stored = stored["seconds"][:, 0] != np.iinfo(np.uint64).max
        found = indices[is_stored]
        pseudonyms[found], rows[found], is_known[found] = candidates[is_stored], stored[is_stored], True

    def convert_unknown[T](convert: Callable[[str], T | None]) -> tuple[np.ndarray, list[T]]:
        """Return the indices of the unknown texts that `convert` changes, and the results."""
        results = {
            index: result
            for index in np.flatnonzero(~is_known).tolist()
            if (result := convert(texts[index])) not in (None, texts[index])
        }
        return np.fromiter(results, np.int64), list(results.values())

    def try_form(convert: Callable[[str], str | None]) -> dict[int, str]:
        indices, forms = convert_unknown(convert)
        read_candidates(indices, secret.compute_pseudonyms(forms))
        return dict(zip(indices.tolist(), forms, strict=True))

    read_candidates(np.arange(len(texts)), pseudonyms)
    indices, parsed_pseudonyms = convert_unknown(parse_pseudonym)
    read_candidates(indices, np.array(parsed_pseudonyms, np.uint64))
    if country and not is_known.all():
        import phonenumbers

        prefix = f"+{phonenumbers.country_code_for_region(country.upper())}"
        trunk_prefix = phonenumbers.ndd_prefix_for_region(country.upper(), True) or ""
        try_form(
            lambda text: (
                prefix + text.removeprefix(trunk_prefix)
                if text.isdigit() and text.startswith(trunk_prefix)
                else None
            )
        )
    for index, form in try_form(lambda text: normalize_identifier(text, country)).items():
        texts[index] = form
    try_form(
        lambda text: (
            None if text.lstrip("+").isdecimal() and text.isascii() else unwrap_phone_number(text, country)
        )
    )
    return pseudonyms, rows, is_known
