//! Reads the usage out of a model's reply as it passes, in any of the three APIs.

use hyper::header::{CONTENT_TYPE, HeaderMap};
use memchr::{memchr, memmem};
use serde::Deserialize;
use tracing::debug;

use super::Account;
use crate::domain::context::Namespace;

/// Of one event, or of a reply that is not streamed. The usage of a longer one is not read.
const MAX_JSON_BYTES: usize = 16 << 20;

/// In tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Without those of the cache.
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

/// An event or a whole reply.
#[derive(Default, Deserialize)]
struct Report {
    model: Option<String>,
    usage: Option<Counts>,
    /// Anthropic's `message_start`, and the last event of OpenAI's responses.
    #[serde(alias = "response")]
    message: Option<Box<Report>>,
}

#[derive(Deserialize)]
struct Counts {
    #[serde(alias = "prompt_tokens")]
    input_tokens: Option<u64>,
    #[serde(alias = "completion_tokens")]
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    #[serde(alias = "prompt_tokens_details")]
    input_tokens_details: Option<Details>,
}

/// OpenAI counts these among the input.
#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

/// It records what it has read when it is dropped, so a reply that is cut off counts too.
pub struct UsageReader {
    account: Account,
    is_stream: bool,
    /// The line, or the reply, that is not complete yet.
    pending: Vec<u8>,
    model: String,
    usage: Usage,
}

impl UsageReader {
    pub fn new(account: Account, headers: &HeaderMap) -> Self {
        let kind = headers.get(CONTENT_TYPE).map(|value| value.as_bytes()).unwrap_or_default();
        let (is_stream, (pending, model, usage)) =
            (!kind.starts_with(b"application/json"), Default::default());
        Self { account, is_stream, pending, model, usage }
    }

    pub fn read(&mut self, mut data: &[u8]) {
        while let Some(end) = memchr(b'\n', data).filter(|_| self.is_stream) {
            self.hold(&data[..end]);
            self.take_pending();
            data = &data[end + 1..];
        }
        self.hold(data);
    }

    fn hold(&mut self, data: &[u8]) {
        if self.pending.len() < MAX_JSON_BYTES {
            self.pending.extend_from_slice(data);
        }
    }

    fn take_pending(&mut self) {
        if memmem::find(&self.pending, br#""usage""#).is_some() {
            let json = self.pending.strip_prefix(b"data:").unwrap_or(&self.pending);
            self.take(serde_json::from_slice(json).unwrap_or_default());
        }
        self.pending.clear();
    }

    /// Each count is a total so far.
    fn take(&mut self, Report { model, usage, message }: Report) {
        message.into_iter().for_each(|inner| self.take(*inner));
        model.into_iter().for_each(|model| self.model = model);
        let Some(counts) = usage else { return };
        let among_input = counts.input_tokens_details.and_then(|it| it.cached_tokens);
        let Usage { input, output, cache_read, cache_write } = &mut self.usage;
        for (total, count) in [
            (input, counts.input_tokens.map(|it| it.saturating_sub(among_input.unwrap_or(0)))),
            (output, counts.output_tokens),
            (cache_read, counts.cache_read_input_tokens.or(among_input)),
            (cache_write, counts.cache_creation_input_tokens),
        ] {
            *total = count.unwrap_or(0).max(*total);
        }
    }
}

impl Drop for UsageReader {
    fn drop(&mut self) {
        self.take_pending();
        let Account { namespace: Namespace { owner, agent }, metrics, .. } = &self.account;
        let Usage { input, output, cache_read, cache_write } = self.usage;
        debug!(%agent, caller = owner.as_stored(), model = self.model, usage = ?self.usage, "a model call");
        for (kind, count) in [
            ("input", input),
            ("output", output),
            ("cache_read", cache_read),
            ("cache_write", cache_write),
        ] {
            let labels = [("agent", agent.to_string()), ("kind", kind.to_owned())];
            metrics.model_tokens.get_or_create(&labels).inc_by(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::proxy::tests::account;

    #[test]
    fn each_api_gives_the_same_usage_wherever_its_reply_is_cut() {
        let anthropic = "event: message_start\r\ndata: {\"message\":{\"model\":\"m\",\"usage\":{\"input_tokens\":10,\
            \"cache_read_input_tokens\":5,\"output_tokens\":1}}}\r\n\r\n\
            data: {\"delta\":{\"text\":\"\\\"usage\\\":{\\\"output_tokens\\\":99}\"}}\n\n\
            data: {\"usage\":{\"output_tokens\":7}}\n\n";
        let chat = "data: {\"model\":\"m\",\"usage\":null}\n\ndata:{\"usage\":{\"prompt_tokens\":15,\
            \"completion_tokens\":7,\"prompt_tokens_details\":{\"cached_tokens\":5}}}\n\ndata: [DONE]\n\n";
        let responses = "data: {\"response\":{\"model\":\"m\",\"usage\":{\"input_tokens\":15,\
            \"output_tokens\":7,\"input_tokens_details\":{\"cached_tokens\":5}}}}";
        let whole = "{\n\"model\":\"m\",\n\"usage\":{\"input_tokens\":10,\"output_tokens\":7,\
            \"cache_read_input_tokens\":5}\n}\n";
        let (events, json) = ("text/event-stream", "application/json; charset=utf-8");
        for (kind, reply) in
            [(events, anthropic), (events, chat), (events, responses), (json, whole)]
        {
            for size in [1, 7, 1000] {
                let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]);
                let mut reader = UsageReader::new(account(), &headers);
                reply.as_bytes().chunks(size).for_each(|chunk| reader.read(chunk));
                reader.take_pending();
                let expected = Usage { input: 10, output: 7, cache_read: 5, cache_write: 0 };
                assert_eq!((&*reader.model, reader.usage), ("m", expected), "{reply}");
            }
        }
    }
}
