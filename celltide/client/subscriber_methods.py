"""The methods of `Client` that read subscribers, segments and the population."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, get_args

from celltide import absence, answers
from celltide.errors import InvalidArgumentError, NoDataYet, UnknownSubscriber
from celltide.layout import demographics, features, friends, opt_outs, routines
from celltide.layout.erasure import find_erased
from celltide.privacy.audit import reveal_numbers, write_audit_entry
from celltide.privacy.identifiers import list_stored_forms
from celltide.privacy.pseudonyms import format_pseudonym, parse_pseudonym
from celltide.reader import ReadSnapshot, SnapshotReader
from celltide.segment_query import parse_segment_query

if TYPE_CHECKING:
    import polars as pl

# The alias is lazy, so `inspect.signature` works on the methods without an import of Polars.
type DataFrame = pl.DataFrame


class SubscriberMethods:
    """Subscribers, segments and population tables, from `reader`. Look-ups are audited."""

    reader: SnapshotReader

    def subscriber(self, subscriber: str, *, who: str | None = None) -> answers.Profile:
        """Return the features, age, gender and routine of `subscriber`, a phone number or a pseudonym.

        The look-up is audited under `who`, by default the current user.
        """
        pseudonym = self._resolve_subscriber(subscriber, "profile", who)

        def read_answer(snapshot: ReadSnapshot) -> Any:
            namespace, prediction, routine = snapshot.namespace, None, None
            if not opt_outs.find_opted_out(namespace, [pseudonym]):
                prediction = demographics.read_prediction(namespace, pseudonym)
                routine = routines.read_routine(namespace, pseudonym)
            return {
                **snapshot.get_model_freshness("demographics", "routines"),
                "subscriber": format_pseudonym(pseudonym),
                "features": features.read_features(namespace, pseudonym) or {},
                "demographics": prediction,
                "routine": routine,
                "absent": absence.explain_profile(snapshot, pseudonym, prediction, routine),
            }

        return self.reader.read_consistently(read_answer)

    def subscribers(self, subscribers: Iterable[str | int], *, who: str | None = None) -> DataFrame:
        """Return a row for each of `subscribers`, in order, with their attributes and features.

        An unknown one has `known` false and nulls. The look-up is audited under `who`.
        """
        from celltide.subscriber_lookup import look_up_subscribers

        identifiers = [subscribers] if isinstance(subscribers, str) else list(map(str, subscribers))
        return look_up_subscribers(self.reader, identifiers, who)

    def segment(self, **criteria: Any) -> answers.SegmentCount:
        """Count the clients who meet `criteria`. A count of 15 or fewer is None.

        `age`, `gender`, `routine`, `home` and `work` each take a value or a list. The last two are areas of
        `geography`. `min_confidence` applies to each selected attribute but the routine.
        """
        from celltide.segments import count_segment

        return count_segment(self.reader, parse_segment_query(criteria))

    def segment_members(self, *, reveal: bool = False, who: str | None = None, **criteria: Any) -> DataFrame:
        """List the clients who meet the `criteria` of `segment`, as phone numbers with `reveal`.

        The list is audited under `who`.
        """
        from celltide.segments import list_segment

        return list_segment(self.reader, parse_segment_query(criteria), reveal, who)[1]

    def friends(
        self, subscriber: str, *, reveal: bool = False, on_net: bool = False, who: str | None = None
    ) -> answers.Friends:
        """Return the closest contacts of `subscriber`, as pseudonyms or, with `reveal`, as phone numbers.

        `on_net` limits them to clients. The look-up is audited under `who`, by default the current user.
        """
        pseudonym = self._resolve_subscriber(subscriber, "friends, revealed" if reveal else "friends", who)
        snapshot, suggestions = self.reader.read_consistently(
            lambda snapshot: (snapshot, friends.read_suggestions(snapshot.namespace, pseudonym, on_net) or [])
        )
        if not suggestions:
            _require_model_results(snapshot, "closeness", "closest contacts")
        contacts = [friend["contact"] for friend in suggestions]
        purpose = f"friends of {format_pseudonym(pseudonym)}"
        names = (
            reveal_numbers(snapshot.namespace, contacts, purpose, who)
            if reveal
            else map(format_pseudonym, contacts)
        )
        rows: Any = [friend | {"contact": name} for friend, name in zip(suggestions, names, strict=True)]
        return {
            **snapshot.get_model_freshness("closeness"),
            "subscriber": format_pseudonym(pseudonym),
            "friends": rows,
            "absent": None if rows else absence.explain_friends(snapshot, pseudonym),
        }

    def population(self, table: answers.PopulationTable) -> answers.Population:
        """Return `table`: residents, workers or home-to-work flows by area, or ownership bias by group."""
        if table not in get_args(answers.PopulationTable):
            raise InvalidArgumentError(f"Choose a table from {', '.join(get_args(answers.PopulationTable))}.")

        def read_answer(snapshot: ReadSnapshot) -> answers.Population:
            _require_model_results(snapshot, "population", "population tables")
            rows = routines.read_population_table(snapshot.namespace, table, snapshot.is_aggregate_scope)
            return {**snapshot.get_model_freshness("population"), "table": table, "rows": rows}

        return self.reader.read_consistently(read_answer)

    def _resolve_subscriber(self, subscriber: str, action: str, who: str | None) -> int:
        """Return the pseudonym of `subscriber`. `action` is audited even if the subscriber is unknown."""
        snapshot = self.reader.read_snapshot()
        namespace, text = snapshot.namespace, str(subscriber).strip()
        candidates = [
            namespace.secret.compute_pseudonym(form)
            for form in list_stored_forms(text, namespace.settings.country)
        ]
        candidates += [] if (parsed_pseudonym := parse_pseudonym(text)) is None else [parsed_pseudonym]
        known_pseudonyms = [
            pseudonym for pseudonym in candidates if features.read_features(namespace, pseudonym)
        ]
        write_audit_entry(namespace, action, format_pseudonym((known_pseudonyms or candidates)[0]), who)
        if not snapshot.stream_time_s:
            raise NoDataYet("No record has been read yet. Run `celltide ingest` or a worker.")
        if not known_pseudonyms or find_erased(namespace, known_pseudonyms[:1]):
            raise UnknownSubscriber("The window holds no record of this subscriber.")
        return known_pseudonyms[0]


def _require_model_results(snapshot: ReadSnapshot, model: str, description: str) -> None:
    if model.encode() not in snapshot.models:
        cause = snapshot.describe_errors(model) or "Ingest call records, or run `celltide refresh`."
        raise NoDataYet(f"There are no {description} yet. {cause}")
