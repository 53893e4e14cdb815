//! The usage ledger, in `relay.db`.

use std::collections::HashMap;

use futures_util::TryStreamExt;
use jiff::civil::Date;
use sqlx::{FromRow, QueryBuilder, Row as _, SqliteConnection};

use super::{RelayDb, StoreError};
use crate::config::Budget;
use crate::domain::budget::Spending;
use crate::domain::journal::Sink;
use crate::domain::usage::{Amount, Filter, Key, Row, Totals};
use crate::dsh::event::{EventType, ModelCall};
use crate::dsh::frames::Header;
use crate::ids::{AgentId, CallerId};
use crate::stores::columns::from_row;
use crate::time::Timestamp;

/// A command in a sandbox can name any model. Past this many on one day, a caller's go under one name.
const MODELS_PER_DAY: u32 = 64;
const OTHER_MODELS: &str = "(other)";
/// How many positions of the journal are read at a time.
const READ_POSITIONS: i64 = 5000;

from_row!(Amount {
    calls,
    input_tokens,
    cache_read_tokens,
    cache_write_tokens,
    output_tokens,
    total_tokens,
    usd,
    estimated_tokens,
    estimated_usd
});

/// A model call as dsh has logged it.
pub struct LoggedCall {
    pub header: Header,
    /// It is from the relay's own dsh, and not only by webhook.
    pub is_followed: bool,
    pub time: Timestamp,
    pub call: ModelCall,
}

#[derive(Clone)]
pub struct UsageStore(pub RelayDb);

impl UsageStore {
    /// The name of its row in `sink_cursors`.
    pub const CURSOR: &str = "usage";

    /// All or none. `position` is how far the journal has been counted with them.
    pub async fn add(&self, totals: &Totals, position: Option<i64>) -> Result<(), StoreError> {
        let mut db = self.0.writer.begin().await?;
        for row in totals.rows() {
            add_row(&mut db, row).await?;
        }
        if let Some(position) = position {
            let update = sqlx::query("UPDATE sink_cursors SET position = ? WHERE sink = ?");
            update.bind(position).bind(Self::CURSOR).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }

    pub async fn rows(
        &self,
        Filter { from, to, caller, agent }: &Filter,
    ) -> Result<Vec<Row>, StoreError> {
        let mut query = QueryBuilder::new("SELECT * FROM usage WHERE TRUE");
        for (condition, value) in [
            (" AND day >= ", from.map(|day| day.to_string())),
            (" AND day <= ", to.map(|day| day.to_string())),
            (" AND caller = ", caller.as_ref().map(|it| it.as_stored().to_owned())),
            (" AND agent = ", agent.as_ref().map(ToString::to_string)),
        ] {
            if let Some(value) = value {
                query.push(condition).push_bind(value);
            }
        }
        let row = |found: sqlx::sqlite::SqliteRow| {
            let day = found.try_get::<&str, _>("day")?.parse().unwrap_or_default();
            let (caller, agent) = (found.try_get("caller")?, found.try_get("agent")?);
            let key = Key { day, caller, agent, model: found.try_get("model")? };
            Ok(Row { key, amount: Amount::from_row(&found)? })
        };
        query.build().fetch_all(&self.0.readers).await?.into_iter().map(row).collect()
    }

    pub async fn spending(&self, caller: &CallerId, today: Date) -> Result<Spending, StoreError> {
        let query = sqlx::query_as(
            "SELECT coalesce(sum(total_tokens + estimated_tokens) FILTER (WHERE day = ?2), 0),
                 total(usd) + total(estimated_usd)
             FROM usage WHERE caller = ?1 AND day BETWEEN ?3 AND ?2",
        );
        let query =
            query.bind(caller).bind(today.to_string()).bind(today.first_of_month().to_string());
        let (tokens_today, usd_this_month) = query.fetch_one(&self.0.readers).await?;
        Ok(Spending { tokens_today, usd_this_month })
    }

    pub async fn callers_since(&self, day: Date) -> Result<Vec<CallerId>, StoreError> {
        let query = sqlx::query_scalar(
            "SELECT DISTINCT caller FROM usage INDEXED BY usage_by_day WHERE day >= ?",
        );
        Ok(query.bind(day.to_string()).fetch_all(&self.0.readers).await?)
    }

    /// The one that each caller last had.
    pub async fn budgets(&self) -> Result<HashMap<CallerId, Budget>, StoreError> {
        let query = sqlx::query_as("SELECT caller, budget FROM last_budgets");
        let rows: Vec<(CallerId, String)> = query.fetch_all(&self.0.readers).await?;
        rows.into_iter().map(|(caller, json)| Ok((caller, serde_json::from_str(&json)?))).collect()
    }

    pub async fn save_budgets(&self, all: &HashMap<CallerId, Budget>) -> Result<(), StoreError> {
        let mut db = self.0.writer.begin().await?;
        for (caller, budget) in all {
            let query = match budget.is_set() {
                true => sqlx::query("REPLACE INTO last_budgets (budget, caller) VALUES (?, ?)")
                    .bind(serde_json::to_string(budget)?),
                false => sqlx::query("DELETE FROM last_budgets WHERE caller = ?"),
            };
            query.bind(caller).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }

    /// How far the journal has been counted.
    pub async fn position(&self) -> Result<i64, StoreError> {
        let query = sqlx::query_scalar("SELECT position FROM sink_cursors WHERE sink = ?");
        Ok(query.bind(Self::CURSOR).fetch_one(&self.0.readers).await?)
    }

    /// The next model calls in the journal, and the position that they reach. An event is taken once, as the
    /// mirror takes it. A fork's copy of its parent's events is left out, and so are the agents of `except`.
    pub async fn logged_calls(
        &self,
        (after, head): (i64, i64),
        except: &[AgentId],
    ) -> Result<(Vec<LoggedCall>, i64), StoreError> {
        let query = sqlx::query_as(
            "SELECT header, followed, time, json, CASE WHEN type = ?6 THEN (
                     SELECT json FROM journal AS request
                     WHERE request.log_id = event.log_id AND request.seq < event.seq AND request.type = ?7
                     ORDER BY request.seq DESC
                 ) END
             FROM journal AS event CROSS JOIN logs ON logs.id = log_id
             WHERE position > ?1 AND position <= ?2 AND sinks & ?3 AND type IN (?5, ?6, ?8)
                 AND coalesce(header ->> 'relayAgent', 'default') NOT IN (SELECT value FROM json_each(?4))
                 AND NOT (coalesce(header ->> 'isSeeded', 0) AND time < created_at)",
        );
        let end = head.min(after.saturating_add(READ_POSITIONS));
        let query = query
            .bind(after)
            .bind(end)
            .bind(Sink::Mirror as i32)
            .bind(serde_json::to_string(except)?);
        let query =
            query.bind(EventType::AssistantMessage.name()).bind(EventType::AssistantAttempt.name());
        let query = query.bind(EventType::RequestHeader.name()).bind(ModelCall::COMPACTION);
        let (mut rows, mut calls) = (query.fetch(&self.0.readers), Vec::new());
        while let Some::<(String, bool, i64, String, Option<String>)>((
            header,
            is_followed,
            time,
            json,
            request,
        )) = rows.try_next().await?
        {
            if let Some((call, header)) =
                ModelCall::read(&json, request.as_deref()).zip(serde_json::from_str(&header).ok())
            {
                calls.push(LoggedCall { header, is_followed, time: Timestamp(time), call });
            }
        }
        Ok((calls, end))
    }
}

async fn add_row(db: &mut SqliteConnection, Row { key, amount }: Row) -> Result<(), StoreError> {
    let insert = sqlx::query(
        "INSERT INTO usage SELECT ?1, ?2, ?3, CASE WHEN max(model = ?4) OR count(*) < ?5 THEN ?4 ELSE ?6 END,
             ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15
         FROM usage WHERE caller = ?1 AND day = ?2 AND agent = ?3
         ON CONFLICT DO UPDATE SET calls = calls + ?7, input_tokens = input_tokens + ?8,
             cache_read_tokens = cache_read_tokens + ?9, cache_write_tokens = cache_write_tokens + ?10,
             output_tokens = output_tokens + ?11, total_tokens = total_tokens + ?12,
             usd = coalesce(usd + ?13, usd, ?13),
             estimated_tokens = estimated_tokens + ?14, estimated_usd = estimated_usd + ?15",
    );
    let insert = insert.bind(key.caller).bind(key.day.to_string()).bind(key.agent).bind(key.model);
    let insert = insert.bind(MODELS_PER_DAY).bind(OTHER_MODELS);
    let insert = amount.counts().into_iter().fold(insert, |it, count| it.bind(count.cast_signed()));
    let insert = insert.bind(amount.usd).bind(amount.estimated_tokens.cast_signed());
    insert.bind(amount.estimated_usd).execute(db).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    use super::*;
    use crate::testing::Stores;

    async fn add(store: &UsageStore, day: Date, model: &str, usd: Option<f64>) {
        let key = Key {
            day,
            caller: CallerId::from_stored("ann"),
            agent: AgentId::Default,
            model: model.into(),
        };
        let amount =
            Amount { calls: 1, total_tokens: 10, estimated_tokens: 1, usd, ..Amount::default() };
        let mut totals = Totals::default();
        totals.add(Row { key, amount });
        store.add(&totals, None).await.unwrap();
    }

    #[actix::test]
    async fn spending_starts_again_with_each_day_and_month() {
        let stores = Stores::open().await;
        let store = UsageStore(stores.db.clone());
        for (month, day, usd) in
            [(1, 31, Some(8.0)), (2, 1, Some(1.0)), (2, 2, None), (2, 2, Some(2.0)), (2, 2, None)]
        {
            add(&store, date(2027, month, day), "m", usd).await;
        }
        let spent =
            async |name, day| store.spending(&CallerId::from_stored(name), day).await.unwrap();
        assert_eq!(
            spent("ann", date(2027, 2, 2)).await,
            Spending { tokens_today: 33, usd_this_month: 3.0 }
        );
        assert_eq!(
            spent("ann", date(2027, 2, 3)).await,
            Spending { tokens_today: 0, usd_this_month: 3.0 }
        );
        assert_eq!(spent("ann", date(2027, 3, 1)).await, Spending::default());
        assert_eq!(spent("bob", date(2027, 2, 2)).await, Spending::default());
    }

    #[actix::test]
    async fn made_up_models_add_no_more_rows_and_are_still_counted() {
        let stores = Stores::open().await;
        let store = UsageStore(stores.db.clone());
        for model in (0..MODELS_PER_DAY + 5).chain([0]) {
            add(&store, date(2027, 1, 1), &model.to_string(), None).await;
        }
        let rows = store.rows(&Filter::default()).await.unwrap();
        let calls = |model| rows.iter().find(|row| row.key.model == model).unwrap().amount.calls;
        assert_eq!(
            (rows.len(), calls("0"), calls(OTHER_MODELS)),
            (MODELS_PER_DAY as usize + 1, 2, 5)
        );
    }
}
