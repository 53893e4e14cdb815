//! Where each chat of OpenAI's API stands, by the hash of its messages.
//!
//! Reading an entry takes it out, so that only one request goes on in its context.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::redis::SharedChats;
use super::{RelayDb, StoreError};
use crate::ids::TaskId;
use crate::time::Timestamp;

/// Its JSON is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LastTurn {
    pub task_id: TaskId,
    /// The request that the chat has been asked to answer.
    pub request_id: Option<String>,
    /// How much of the task's answer earlier messages have.
    pub shown_bytes: usize,
}

#[derive(Clone)]
pub enum ChatStore {
    Local(RelayDb),
    /// In a cluster.
    Shared(SharedChats),
}

impl ChatStore {
    pub async fn put(
        &self,
        digest: &[u8],
        turn: &LastTurn,
        keep: Duration,
    ) -> Result<(), StoreError> {
        let (json, now) = (serde_json::to_string(turn)?, Timestamp::now());
        let db = match self {
            Self::Local(db) => db,
            Self::Shared(shared) => return shared.put(digest, json, keep).await,
        };
        let mut transaction = db.writer.begin().await?;
        // Each new row removes more than one that has expired, so none stays for long.
        let expire = sqlx::query(
            "DELETE FROM chats WHERE id IN (SELECT id FROM chats WHERE expires_at <= ? LIMIT 100)",
        );
        expire.bind(now.0).execute(&mut *transaction).await?;
        let insert =
            sqlx::query("INSERT INTO chats (digest, last_turn, expires_at) VALUES (?, ?, ?)");
        insert.bind(digest).bind(json).bind(now.plus(keep).0).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns whether it was there.
    pub async fn remove(&self, digest: &[u8], turn: &LastTurn) -> Result<bool, StoreError> {
        let json = serde_json::to_string(turn)?;
        match self {
            Self::Shared(shared) => shared.remove(digest, json).await,
            Self::Local(db) => {
                let query = sqlx::query("DELETE FROM chats WHERE digest = ? AND last_turn = ?");
                Ok(query.bind(digest).bind(json).execute(&db.writer).await?.rows_affected() > 0)
            }
        }
    }

    /// The newest, since an older chat that is alike has more likely been left.
    pub async fn take(&self, digest: &[u8]) -> Result<Option<LastTurn>, StoreError> {
        let json: Option<String> = match self {
            Self::Shared(shared) => shared.take(digest).await?,
            Self::Local(db) => {
                let query = sqlx::query_scalar(
                    "DELETE FROM chats WHERE id = (
                        SELECT id FROM chats WHERE digest = ? AND +expires_at > ? ORDER BY id DESC LIMIT 1
                    ) RETURNING last_turn",
                );
                query.bind(digest).bind(Timestamp::now().0).fetch_all(&db.writer).await?.pop()
            }
        };
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[actix::test]
    async fn each_entry_is_taken_once_and_only_in_its_time() {
        let folder = tempfile::tempdir().unwrap();
        let store = ChatStore::Local(RelayDb::open(&folder.path().join("db")).await.unwrap());
        for (task, seconds) in [("older", 600), ("newer", 600), ("expired", 0)] {
            let turn = LastTurn { task_id: task.into(), ..LastTurn::default() };
            store.put(b"alike", &turn, Duration::from_secs(seconds)).await.unwrap();
        }
        assert_eq!(store.take(b"other").await.unwrap(), None);
        for expected in [Some("newer"), Some("older"), None] {
            let taken = store.take(b"alike").await.unwrap();
            assert_eq!(taken.as_ref().map(|turn| turn.task_id.as_str()), expected);
        }
    }
}
