//! The audit log, in `relay.db`.

use sqlx::QueryBuilder;

use super::{RelayDb, StoreError};
use crate::domain::audit::{Entry, Filter, first_id_at};
use crate::time::Timestamp;

const ROWS_PER_INSERT: usize = 500;
/// So that one round does not keep task writes waiting.
const ROWS_PER_DELETE: u32 = 2000;

#[derive(Clone)]
pub struct AuditStore(pub RelayDb);

impl AuditStore {
    /// An entry that is there already is left as it is.
    pub async fn add(&self, entries: &[Entry]) -> Result<(), StoreError> {
        for chunk in entries.chunks(ROWS_PER_INSERT) {
            let mut insert = QueryBuilder::new("INSERT OR IGNORE INTO audit ");
            insert.push_values(chunk, |mut row, entry| {
                let Entry { id, time, action, caller, agent, session_id, task_id, detail } = entry;
                row.push_bind(id)
                    .push_bind(time.0)
                    .push_bind(action)
                    .push_bind(caller)
                    .push_bind(agent);
                row.push_bind(session_id).push_bind(task_id);
                row.push_bind(serde_json::to_string(detail).unwrap_or_default());
            });
            self.0.commits.write(insert).await?;
        }
        Ok(())
    }

    /// Newest first.
    pub async fn list(&self, filter: &Filter, limit: u32) -> Result<Vec<Entry>, StoreError> {
        let mut query = QueryBuilder::new("SELECT * FROM audit WHERE TRUE");
        if let Some(action) = filter.action {
            query.push(" AND action = ").push_bind(action);
        }
        for (condition, value) in [
            (" AND caller = ", filter.caller.as_ref().map(|it| it.as_stored().to_owned())),
            (" AND agent = ", filter.agent.as_ref().map(ToString::to_string)),
            (" AND session_id = ", filter.session_id.as_ref().map(ToString::to_string)),
            (" AND task_id = ", filter.task_id.as_ref().map(ToString::to_string)),
            (" AND id >= ", filter.since.map(first_id_at)),
            (" AND id < ", filter.until.map(first_id_at)),
            (" AND id < ", filter.page_token.clone().filter(|token| !token.is_empty())),
        ] {
            if let Some(value) = value {
                query.push(condition).push_bind(value);
            }
        }
        let query = query.push(" ORDER BY id DESC LIMIT ").push_bind(limit).build_query_as();
        let entry = |(id, time, action, caller, agent, session_id, task_id, detail): (
            _,
            _,
            _,
            _,
            _,
            _,
            _,
            String,
        )| {
            let (time, detail) = (Timestamp(time), serde_json::from_str(&detail)?);
            Ok(Entry { id, time, action, caller, agent, session_id, task_id, detail })
        };
        query.fetch_all(&self.0.readers).await?.into_iter().map(entry).collect()
    }

    /// Returns how many there were.
    pub async fn remove_before(
        &self,
        time: Timestamp,
        is_dry_run: bool,
    ) -> Result<u64, StoreError> {
        let count =
            sqlx::query_scalar("SELECT count(*) FROM audit WHERE id < ?").bind(first_id_at(time));
        let count: u64 = count.fetch_one(&self.0.readers).await?;
        for _ in (0..count.div_ceil(ROWS_PER_DELETE.into())).filter(|_| !is_dry_run) {
            let delete = sqlx::query(
                "DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE id < ? LIMIT ?)",
            );
            delete.bind(first_id_at(time)).bind(ROWS_PER_DELETE).execute(&self.0.writer).await?;
        }
        Ok(count)
    }
}
