//! `dsh-relay init`

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::token::NewToken;

const TEMPLATE: &str = include_str!("team.toml");

#[derive(Debug, thiserror::Error)]
pub enum InitError {
    #[error("{} exists, and is left as it is; --config names another file", .0.display())]
    Exists(PathBuf),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn run(path: &Path) -> Result<(), InitError> {
    let (admin, client) = (NewToken::random()?, NewToken::random()?);
    let text =
        TEMPLATE.replace("ADMIN_SHA256", &admin.sha256).replace("CLIENT_SHA256", &client.sha256);
    // Only its owner reads it, since secrets are likely to be added.
    let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    created.and_then(|mut file| file.write_all(text.as_bytes())).map_err(|error| {
        match error.kind() {
            io::ErrorKind::AlreadyExists => InitError::Exists(path.to_owned()),
            _ => InitError::Write(path.to_owned(), error),
        }
    })?;
    eprintln!(
        "Wrote {}. It has only the hashes of these tokens, so they are shown only now.",
        path.display()
    );
    writeln!(io::stdout(), "admin   {}\nclient  {}", admin.secret, client.secret)?;
    eprintln!("Next: set DEEPSEEK_API_KEY, run dsh-relay doctor, and then dsh-relay.");
    Ok(())
}
