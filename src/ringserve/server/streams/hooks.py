"""The server's part in a stream's life: the key's limit, the audit log and the final wipe."""

from ringserve.errors import OverloadedError
from ringserve.frontend.sessions.registry import StreamHooks
from ringserve.frontend.sessions.session import Session
from ringserve.server.http.access import Access
from ringserve.server.http.errors import audit_unavailable
from ringserve.server.service import Service


class ServerHooks(StreamHooks):
    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access

    def admit(self, owner: str, streams: int) -> None:
        if self._service.audit_log is not None and not self._service.audit_log.flush():
            raise OverloadedError(
                str(audit_unavailable()), retry_after=5, reason="audit_unavailable"
            )
        limit = self._access.key_named(owner).max_streams
        if limit is not None and streams >= limit:
            raise OverloadedError(
                f"This key has its limit of {limit} streams. Close one, or retry later.",
                retry_after=5,
                reason="key_limit",
            )

    def refused(self, reason: str) -> None:
        self._service.metrics.count_refusal(reason)

    def attached(self, session: Session, resumed: bool) -> None:
        if log := self._service.audit_log:
            event = "stream_resume" if resumed else "stream_open"
            log.record(event, stream_id=session.id, key=session.owner or None)

    def ended(self, session: Session, ending: str | None) -> None:
        fields = {
            "stream_id": session.id,
            "key": session.owner or None,
            "outcome": ending or "shutdown",
            "position": session.shape()["position"],
            "completion_tokens": session.tokens_generated,
        }
        self._service.record_once_wiped("stream_end", fields)
