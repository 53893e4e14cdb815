//! One model call on its way through the proxy: checked against its caller's budgets, and counted as its reply passes.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use serde::Deserialize;

use super::reply::{Refusal, Reply};
use super::usage::UsageReader;
use crate::actors::ledger::{Ledger, Work};
use crate::config::Price;
use crate::domain::context::Namespace;
use crate::domain::usage::{Amount, Key, Row};
use crate::dsh::event::Usage;
use crate::text::excerpt;
use crate::time::Timestamp;

/// A reply waits until a report of its usage is on disk, so that a crash loses none that dsh has seen. Providers
/// report once or twice. One that does so with every delta is not held up for the rest.
const AWAITED_REPORTS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(1);

/// If it is dropped before the provider has said what it used, it records an estimate. Otherwise a command could
/// have calls for nothing by hanging up in time.
pub struct CountedCall {
    ledger: Ledger,
    key: Key,
    price: Option<Price>,
    /// `None` once the provider has refused it.
    input_estimate: Option<u64>,
    reader: UsageReader,
    /// Not yet recorded.
    calls: u64,
}

impl CountedCall {
    pub async fn admit(
        ledger: &Ledger,
        namespace: &Namespace,
        body: Bytes,
    ) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Request {
            model: String,
        }
        let reading = tokio::task::spawn_blocking(move || {
            let model = serde_json::from_slice(&body).map(|Request { model }| model);
            (
                excerpt(&model.unwrap_or_default(), Key::MODEL_CHARACTERS).into_owned(),
                estimate_tokens(&body),
            )
        });
        let (model, estimate) = reading.await.map_err(Refusal::unavailable)?;
        ledger.admit(namespace, Work { model: Some(model.clone()), ..Work::default() }).await?;
        let (price, Namespace { owner, agent }) = (ledger.price(&model), namespace.clone());
        let key = Key { day: Timestamp::now().day(), caller: owner, agent, model };
        Ok(Self {
            ledger: ledger.clone(),
            key,
            price,
            input_estimate: Some(estimate),
            reader: UsageReader::default(),
            calls: 0,
        })
    }

    pub fn count(mut self, sent: Result<Reply, Refusal>) -> Result<Reply, Refusal> {
        let reply = match sent {
            Ok(reply) if reply.status().is_success() => reply,
            refused => {
                self.input_estimate = None;
                return refused;
            }
        };
        (self.reader, self.calls) = (UsageReader::new(reply.headers()), 1);
        Ok(reply.map(|mut body| {
            let frames = async_stream::stream! {
                let mut awaited = 0..AWAITED_REPORTS;
                while let Some(frame) = body.frame().await {
                    let data = frame.as_ref().ok().and_then(|frame| frame.data_ref());
                    data.inspect(|data| self.reader.read(data));
                    if let Some(added) = self.reader.take_added() {
                        self.record(Amount::reported(added, self.price.as_ref()));
                        if awaited.next().is_some() {
                            self.ledger.flush(PATIENCE).await;
                        }
                    }
                    yield frame;
                }
            };
            StreamBody::new(frames).boxed_unsync()
        }))
    }

    fn record(&mut self, amount: Amount) {
        let amount = Amount { calls: std::mem::take(&mut self.calls), ..amount };
        self.ledger.record(Row { key: self.key.clone(), amount });
    }
}

impl Drop for CountedCall {
    fn drop(&mut self) {
        self.reader.finish();
        if let Some(added) = self.reader.take_added() {
            self.record(Amount::reported(added, self.price.as_ref()));
        }
        if let Some((input, (lacks_input, output_tokens))) =
            self.input_estimate.zip(self.reader.unreported())
        {
            let usage = Usage {
                input_tokens: if lacks_input { input } else { 0 },
                output_tokens,
                ..Usage::default()
            };
            self.record(Amount::estimated(usage, self.price.as_ref()));
        }
    }
}

/// A token for each four bytes. An image in base64 counts as about a thousand, whatever its size.
fn estimate_tokens(body: &[u8]) -> u64 {
    let runs = body.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
    runs.map(|run| run.len().min(4096) as u64 + 1).sum::<u64>() / 4
}
