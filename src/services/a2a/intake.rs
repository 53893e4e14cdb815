//! Makes a message ready for dsh before it is accepted, so that a bad part is the caller's error.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio::time::{Instant, timeout_at};
use url::Url;

use crate::a2a::{A2aError, Content, Message, Part};
use crate::actors::directory::Directory;
use crate::config::Style;
use crate::domain::caller::Caller;
use crate::domain::task::prompt::{Piece, label};
use crate::net::{Fetcher, without_secrets};

/// Less than a node that has passed the message on will wait.
const ALL_DOWNLOADS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Intake {
    pub style: Style,
    pub fetcher: Fetcher,
    /// `limits.download_bytes`
    pub download_bytes: usize,
    pub directory: Directory,
}

impl Intake {
    pub(super) async fn prepare(
        &self,
        caller: &Caller,
        message: &Message,
    ) -> Result<Vec<Piece>, A2aError> {
        let plugin = self.style == Style::Plugin;
        let mut allowance = self.download_bytes;
        let (mut pieces, deadline) = (Vec::new(), Instant::now() + ALL_DOWNLOADS);
        for (index, part) in message.parts.iter().enumerate() {
            let label = label(index, part);
            let piece = timeout_at(deadline, self.piece(&label, part, &mut allowance)).await;
            let too_slow =
                |_| Err(format!("the message's URLs took over {ALL_DOWNLOADS:?} together"));
            let piece = match piece.unwrap_or_else(too_slow) {
                Ok(piece) => piece,
                Err(problem) if plugin => Some(undelivered(part, &problem)),
                Err(problem) => return Err(A2aError::params(label, problem)),
            };
            if let Some(piece) = piece {
                if let Piece::Text(text) = &piece
                    && !self.directory.may_refer(caller, text).await?
                {
                    return Err(A2aError::params(
                        label,
                        "refers to a dsh session that is not yours, or not on this node",
                    ));
                }
                pieces.push(piece);
            }
        }
        // dsh-a2a answers an empty first message with a failed task.
        if pieces.is_empty() && !(plugin && message.task_id.is_empty()) {
            return Err(A2aError::params("message.parts", "hold only blank text"));
        }
        Ok(pieces)
    }

    async fn piece(
        &self,
        label: &str,
        part: &Part,
        allowance: &mut usize,
    ) -> Result<Option<Piece>, String> {
        let file = |name: &str, media_type: &str, bytes| {
            let name = if part.filename.is_empty() { name } else { &part.filename };
            let media_type = if part.media_type.is_empty() { media_type } else { &part.media_type };
            Piece::from_file(label.to_owned(), name, media_type, bytes).map(Some)
        };
        match &part.content {
            Content::Text(_) | Content::Data(_) => Ok(Piece::from_text_or_data(part)),
            Content::Raw(data) => file("", "", data.0.clone()),
            Content::Url(url) => {
                let url =
                    Url::parse(url).map_err(|error| format!("the URL is not valid: {error}"))?;
                let fetched = self.fetcher.fetch(&url, *allowance).await;
                let download = fetched.map_err(|error| format!("cannot be fetched: {error}"))?;
                *allowance -= download.bytes.len();
                file(
                    &percent_decode_str(url.path()).decode_utf8_lossy(),
                    &download.media_type,
                    download.bytes,
                )
            }
        }
    }
}

/// dsh-a2a tells the agent about a file that it could not deliver, and goes on.
fn undelivered(part: &Part, problem: &str) -> Piece {
    let url = if let Content::Url(url) = &part.content { Url::parse(url).ok() } else { None };
    let place = url.map(|url| format!(" at {}", without_secrets(&url))).unwrap_or_default();
    let Part { filename, media_type, .. } = part;
    Piece::Text(format!("[attachment {filename:?} ({media_type}){place} not delivered: {problem}]"))
}
