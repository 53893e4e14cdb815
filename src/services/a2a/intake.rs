//! Makes a message ready for dsh before it is accepted, so that a bad part is the caller's error.

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio::time::{Instant, timeout_at};
use url::Url;

use crate::a2a::{A2aError, Content, FileContent, Message, Part, SendRequest, StoredFile};
use crate::actors::directory::Directory;
use crate::config::Style;
use crate::domain::caller::Caller;
use crate::domain::task::MessageKey;
use crate::domain::task::prompt::{Piece, label};
use crate::net::{FetchError, Fetcher, without_secrets};
use crate::offload::{blocking, if_large};
use crate::stores::StoreError;
use crate::stores::files::FileStore;

/// Less than a node that has passed the message on will wait.
const ALL_DOWNLOADS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Intake {
    pub style: Style,
    pub fetcher: Fetcher,
    /// `limits.download_bytes`
    pub download_bytes: usize,
    pub directory: Directory,
    pub files: FileStore,
}

enum Problem {
    OfPart(String),
    OfDisk(io::Error),
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::OfDisk(error)
    }
}

impl Intake {
    /// Sets the request's digest, and moves its files to disk. Returns how much of its body they were.
    pub(super) async fn store_files(&self, request: &mut SendRequest) -> Result<usize, StoreError> {
        let (mut message, files) = (std::mem::take(&mut request.message), self.files.clone());
        let has_files = message.parts.iter().any(|part| part.file().is_some());
        let size = if has_files { usize::MAX } else { message.size(0) };
        let storing = if_large(size, move || {
            let digest = MessageKey::of(&message).digest;
            files.store_all(message.parts.iter_mut().filter_map(Part::file_mut))?;
            io::Result::Ok((message, digest))
        });
        (request.message, request.digest) = storing.await?;
        let stored = request.message.parts.iter().filter_map(|part| part.file()?.as_stored());
        Ok(stored.map(StoredFile::base64_bytes).sum::<u64>() as usize)
    }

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
            let too_slow = |_| {
                Err(Problem::OfPart(format!(
                    "the message's URLs took over {ALL_DOWNLOADS:?} together"
                )))
            };
            let piece = match piece.unwrap_or_else(too_slow) {
                Ok(piece) => piece,
                Err(Problem::OfDisk(error)) => return Err(StoreError::from(error).into()),
                Err(Problem::OfPart(problem)) if plugin => Some(undelivered(part, &problem)),
                Err(Problem::OfPart(problem)) => return Err(A2aError::params(label, problem)),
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
    ) -> Result<Option<Piece>, Problem> {
        let (file, name, media_type) = match &part.content {
            Content::Raw(FileContent::Stored(file)) => (file.clone(), String::new(), String::new()),
            Content::Url(url) => self.download(url, allowance).await?,
            _ => return Ok(Piece::from_text_or_data(part)),
        };
        let or = |own: &String, other| if own.is_empty() { other } else { own.clone() };
        let (name, media_type) = (or(&part.filename, name), or(&part.media_type, media_type));
        let (label, path) = (label.to_owned(), self.files.path(&file.sha256));
        blocking(move || {
            let content = (FileContent::Stored(file), BufReader::new(File::open(path)?));
            Piece::from_file(label, &name, &media_type, content).map(Some).map_err(Problem::OfPart)
        })
        .await
    }

    /// With the name and the type that it was served under.
    async fn download(
        &self,
        url: &str,
        allowance: &mut usize,
    ) -> Result<(StoredFile, String, String), Problem> {
        let invalid = |error| Problem::OfPart(format!("the URL is not valid: {error}"));
        let (url, draft) = (Url::parse(url).map_err(invalid)?, self.files.draft()?);
        let mut into = tokio::fs::File::from_std(draft.as_file().try_clone()?);
        let media_type = match self.fetcher.fetch(&url, *allowance, &mut into).await {
            Ok(media_type) => media_type,
            Err(FetchError::Disk(error)) => return Err(error.into()),
            Err(error) => return Err(Problem::OfPart(format!("cannot be fetched: {error}"))),
        };
        let files = self.files.clone();
        let file = blocking(move || files.keep(draft)).await?;
        *allowance = allowance.saturating_sub(file.bytes as usize);
        Ok((file, percent_decode_str(url.path()).decode_utf8_lossy().into(), media_type))
    }
}

/// dsh-a2a tells the agent about a file that it could not deliver, and goes on.
fn undelivered(part: &Part, problem: &str) -> Piece {
    let url = if let Content::Url(url) = &part.content { Url::parse(url).ok() } else { None };
    let place = url.map(|url| format!(" at {}", without_secrets(&url))).unwrap_or_default();
    let Part { filename, media_type, .. } = part;
    let notice =
        format!("[attachment {filename:?} ({media_type}){place} not delivered: {problem}]");
    Piece::Text(Arc::from(notice))
}
