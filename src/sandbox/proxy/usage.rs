//! Reads the usage out of a model's reply as it passes, in any of the three APIs.

use hyper::header::{CONTENT_TYPE, HeaderMap};
use memchr::{memchr, memmem};
use serde::Deserialize;

use crate::dsh::event::Usage;

/// Of one event, or of a reply that is not streamed. The usage of a longer one is not read.
const MAX_JSON_BYTES: usize = 16 << 20;

/// Input without that of the cache, output, and what the cache read and wrote.
type Tokens = [u64; 4];

/// An event or a whole reply.
#[derive(Default, Deserialize)]
struct Report {
    usage: Option<Counts>,
    /// Anthropic's `message_start`, whose output is still to come.
    message: Option<Box<Report>>,
    /// The last event of OpenAI's responses.
    response: Option<Box<Report>>,
}

/// Some gateways send two APIs' names at once.
#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u64>,
    prompt_tokens: Option<u64>,
    output_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    input_tokens_details: Option<Details>,
    prompt_tokens_details: Option<Details>,
}

/// OpenAI counts these among the input.
#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

#[derive(Default)]
pub struct UsageReader {
    is_stream: bool,
    /// The line, or the reply, that is not complete yet.
    pending: Vec<u8>,
    reported: Tokens,
    taken: Tokens,
    /// The provider has said what the output was.
    is_complete: bool,
    /// A token for each event, or for each four bytes of a reply that is not streamed.
    output_estimate: u64,
}

impl UsageReader {
    pub fn new(headers: &HeaderMap) -> Self {
        let kind = headers.get(CONTENT_TYPE).map(|value| value.as_bytes()).unwrap_or_default();
        Self { is_stream: !kind.starts_with(b"application/json"), ..Self::default() }
    }

    pub fn read(&mut self, mut data: &[u8]) {
        while let Some(end) = memchr(b'\n', data).filter(|_| self.is_stream) {
            self.hold(&data[..end]);
            self.finish();
            data = &data[end + 1..];
        }
        self.hold(data);
    }

    /// Takes what is pending as a whole line or reply.
    pub fn finish(&mut self) {
        let event = self.pending.strip_prefix(b"data:");
        self.output_estimate +=
            if self.is_stream { event.is_some().into() } else { self.pending.len() as u64 / 4 };
        let json = Some(event.unwrap_or(&self.pending))
            .filter(|json| memmem::find(json, br#""usage""#).is_some());
        if let Some(Report { usage, message, response }) =
            json.and_then(|json| serde_json::from_slice(json).ok())
        {
            let last = usage.or(response.and_then(|it| it.usage));
            self.is_complete |= last.is_some();
            last.or(message.and_then(|it| it.usage))
                .into_iter()
                .for_each(|counts| self.note(counts));
        }
        self.pending.clear();
    }

    /// What has been reported since this was last called.
    pub fn take_added(&mut self) -> Option<Usage> {
        let before = Some(std::mem::replace(&mut self.taken, self.reported))
            .filter(|it| *it != self.reported)?;
        let [input_tokens, output_tokens, read, write] =
            std::array::from_fn(|kind| self.reported[kind] - before[kind]);
        let (cache_read_tokens, cache_write_tokens) = (Some(read), Some(write));
        Some(Usage {
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
            reasoning_tokens: None,
        })
    }

    /// For a reply that ended early or had no usage: whether even its input is unknown, and its output at a guess.
    pub fn unreported(&self) -> Option<(bool, u64)> {
        (!self.is_complete).then_some((self.reported == Tokens::default(), self.output_estimate))
    }

    fn hold(&mut self, data: &[u8]) {
        if self.pending.len() < MAX_JSON_BYTES {
            self.pending.extend_from_slice(data);
        }
    }

    /// Each report has the totals so far.
    fn note(&mut self, counts: Counts) {
        let details = counts.prompt_tokens_details.or(counts.input_tokens_details);
        let among_input = details.and_then(|it| it.cached_tokens);
        let counts = [
            counts
                .input_tokens
                .max(counts.prompt_tokens)
                .map(|it| it.saturating_sub(among_input.unwrap_or(0))),
            counts.output_tokens.max(counts.completion_tokens),
            counts.cache_read_input_tokens.or(among_input),
            counts.cache_creation_input_tokens,
        ];
        for (total, count) in self.reported.iter_mut().zip(counts) {
            *total = count.unwrap_or(0).max(*total);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let both =
            chat.replace("\"completion_", "\"input_tokens\":0,\"output_tokens\":7,\"completion_");
        let (events, json) = ("text/event-stream", "application/json; charset=utf-8");
        for (kind, reply) in [
            (events, anthropic),
            (events, chat),
            (events, &both),
            (events, responses),
            (json, whole),
        ] {
            for size in [1, 7, 1000] {
                let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]);
                let mut reader = UsageReader::new(&headers);
                reply.as_bytes().chunks(size).for_each(|chunk| reader.read(chunk));
                reader.finish();
                assert_eq!(
                    (reader.reported, reader.unreported()),
                    ([10, 7, 5, 0], None),
                    "{reply}"
                );
            }
        }
    }

    #[test]
    fn each_token_is_handed_over_once_and_a_reply_that_breaks_off_says_what_it_lacks() {
        let mut reader = UsageReader::new(&HeaderMap::new());
        reader.read(b"data: {}\n\n");
        assert_eq!((reader.take_added(), reader.unreported()), (None, Some((true, 1))));
        reader.read(b"data: {\"message\":{\"usage\":{\"input_tokens\":10,\"output_tokens\":1}}}\n\ndata: {}\n");
        assert_eq!(
            (reader.take_added().unwrap().total(), reader.unreported()),
            (11, Some((false, 3)))
        );
        reader.read(b"data: {\"usage\":{\"output_tokens\":7}}\n");
        assert_eq!((reader.take_added().unwrap().total(), reader.take_added()), (6, None));
    }
}
