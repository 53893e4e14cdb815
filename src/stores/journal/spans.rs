//! The spans that wait to be sent. Those that have been refused least often go first.

use futures_util::TryStreamExt;

use super::{JournalError, JournalStore};
use crate::domain::trace::Destination;
use crate::ids::SessionId;
use crate::stores::columns::from_row;
use crate::time::Timestamp;

const BATCH_BYTES: usize = 3 << 20;
const BATCH_SPANS: u32 = 1000;

pub struct WaitingSpan {
    id: i64,
    pub session_id: SessionId,
    pub protobuf: Vec<u8>,
    pub refusals: i64,
    pub refused_at: i64,
    pub lone_refusals: u32,
}

from_row!(WaitingSpan { id, session_id, protobuf, refusals, refused_at, lone_refusals });

pub struct SpanBacklog {
    pub spans: i64,
    pub never_refused: i64,
    pub bytes: i64,
}

from_row!(SpanBacklog { spans, never_refused, bytes });

impl JournalStore {
    pub async fn span_backlog(
        &self,
        destination: Destination,
    ) -> Result<SpanBacklog, JournalError> {
        let query = sqlx::query_as(
            "SELECT count(*) AS spans, count(*) FILTER (WHERE refusals = 0) AS never_refused,
                 coalesce(sum(size), 0) AS bytes
             FROM spans WHERE destination = ?",
        );
        Ok(query.bind(destination.name()).fetch_one(&self.db.readers).await?)
    }

    /// As many as fit in a request, oldest first. All have been refused equally often.
    pub async fn next_spans(
        &self,
        destination: Destination,
    ) -> Result<Vec<WaitingSpan>, JournalError> {
        let query = sqlx::query_as::<_, WaitingSpan>(
            "SELECT id, session_id, span AS protobuf, refusals, refused_at, lone_refusals FROM spans
             WHERE destination = ?1 AND refusals = (SELECT min(refusals) FROM spans WHERE destination = ?1)
             ORDER BY id LIMIT ?2",
        );
        let mut rows = query.bind(destination.name()).bind(BATCH_SPANS).fetch(&self.db.readers);
        let (mut spans, mut bytes) = (Vec::new(), 0);
        while let Some(span) = rows.try_next().await? {
            bytes += span.protobuf.len();
            if !spans.is_empty() && bytes > BATCH_BYTES {
                break;
            }
            spans.push(span);
        }
        Ok(spans)
    }

    /// Takes the span, and those that came before it in its batch.
    pub async fn delete_spans_through(
        &self,
        destination: Destination,
        last: &WaitingSpan,
    ) -> Result<(), JournalError> {
        let delete =
            sqlx::query("DELETE FROM spans WHERE destination = ? AND refusals = ? AND id <= ?");
        let delete = delete.bind(destination.name()).bind(last.refusals).bind(last.id);
        delete.execute(&self.db.writer).await?;
        Ok(())
    }

    /// Puts the same spans behind those that have been refused less often.
    pub async fn postpone_spans_through(
        &self,
        destination: Destination,
        last: &WaitingSpan,
    ) -> Result<(), JournalError> {
        let update = sqlx::query(
            "UPDATE spans SET refusals = refusals + 1 WHERE destination = ? AND refusals = ? AND id <= ?",
        );
        let update = update.bind(destination.name()).bind(last.refusals).bind(last.id);
        update.execute(&self.db.writer).await?;
        Ok(())
    }

    /// For one that was refused alone. It goes behind the rest of its batch, however often that is postponed.
    pub async fn postpone_span(
        &self,
        span: &WaitingSpan,
        lone_refusals: u32,
    ) -> Result<(), JournalError> {
        let update = sqlx::query(
            "UPDATE spans SET refusals = refusals + ?, refused_at = ?, lone_refusals = ? WHERE id = ?",
        );
        let update =
            update.bind(BATCH_SPANS).bind(Timestamp::now().0).bind(lone_refusals).bind(span.id);
        update.execute(&self.db.writer).await?;
        Ok(())
    }
}
