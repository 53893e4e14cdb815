//! Small helpers for text that people wrote or will read.

use std::borrow::Cow;
use std::error::Error;

/// Decodes UTF-8, or what a byte order mark announces. `None` when the bytes are not valid.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (!malformed).then_some(text)
}

/// At most `limit` characters of `text`, the last an ellipsis when some were cut.
pub fn excerpt(text: &str, limit: usize) -> Cow<'_, str> {
    if text.chars().nth(limit).is_none() {
        return Cow::Borrowed(text);
    }
    text.chars().take(limit.saturating_sub(1)).chain(['…']).collect()
}

/// The innermost cause, which is where network libraries keep "connection refused".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |&error| error.source()).last();
    innermost.unwrap_or(error).to_string()
}

/// The last component of a name that someone else chose, safe to use inside a folder.
pub fn file_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let safe = sanitize_filename::sanitize(last);
    if safe.trim_matches(['.', ' ']).is_empty() { "unnamed-file".to_owned() } else { safe }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_cannot_leave_its_folder() {
        assert_eq!(file_name("../../etc/passwd"), "passwd");
        assert_eq!(file_name("C:\\Users\\me\\résumé 2.pdf"), "résumé 2.pdf");
        assert_eq!(file_name("a\0b\n.txt"), "ab.txt");
        for nothing in ["", "..", "dir/", " . "] {
            assert_eq!(file_name(nothing), "unnamed-file");
        }
    }

    #[test]
    fn an_excerpt_counts_characters() {
        assert_eq!(excerpt("会话会话", 4), "会话会话");
        assert_eq!(excerpt("会话会话会", 4), "会话会…");
    }
}
