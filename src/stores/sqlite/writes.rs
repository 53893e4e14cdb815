//! Commits a group of task writes through the view `task_writes`, whose trigger has the rules.

use sqlx::{QueryBuilder, Sqlite};

use super::encode;
use crate::domain::task::TaskRecord;
use crate::stores::{RelayDb, StoreError, Write, Written};

/// A write, with its record as JSON.
type Encoded<'a> = (&'a Write, String);

pub async fn commit(
    db: &RelayDb,
    batch: &[Write],
    has_outbox: bool,
) -> Result<Vec<Written>, StoreError> {
    let mut encoded = Vec::with_capacity(batch.len());
    for write in batch {
        encoded.push((write, encode(&write.record).await?));
    }
    if outcome(db.commits.write(insert(&encoded, has_outbox)).await)? == Written::Done {
        return Ok(vec![Written::Done; batch.len()]);
    }
    // One of them was turned down, which undid them all.
    let (mut transaction, mut outcomes) = (db.writer.begin().await?, Vec::new());
    for one in encoded.chunks(1) {
        outcomes.push(outcome(insert(one, has_outbox).build().execute(&mut *transaction).await)?);
    }
    transaction.commit().await?;
    Ok(outcomes)
}

fn insert(writes: &[Encoded], has_outbox: bool) -> QueryBuilder<Sqlite> {
    let mut insert = QueryBuilder::new("INSERT INTO task_writes ");
    insert.push_values(writes, |mut row, (Write { record, message }, json)| {
        let TaskRecord { context, task, revision, run, .. } = &**record;
        let files = Vec::from_iter(record.stored_files().map(|file| file.sha256));
        row.push_bind(&task.id)
            .push_bind(&context.owner)
            .push_bind(&context.id)
            .push_bind(&context.session_id)
            .push_bind(task.status.state as i32)
            .push_bind(task.status.timestamp.0)
            .push_bind(run.is_some())
            .push_bind(revision)
            .push_bind(json)
            .push_bind(&context.agent)
            .push_bind(context.workspace.to_string_lossy())
            .push_bind(message.as_ref().map(|key| &key.message_id))
            .push_bind(message.as_ref().map(|key| &key.digest))
            .push_bind((!files.is_empty()).then(|| serde_json::json!(files).to_string()))
            .push_bind(has_outbox);
    });
    insert
}

fn outcome<T>(result: sqlx::Result<T>) -> Result<Written, StoreError> {
    let Err(error) = result else { return Ok(Written::Done) };
    match error.as_database_error().map(|raised| raised.message()) {
        Some("repeated message") => Ok(Written::RepeatedMessage),
        Some("overtaken") => Ok(Written::Overtaken),
        _ => Err(error.into()),
    }
}
