//! The profile that dsh makes in its home at its first start.

use std::io;
use std::path::Path;

use cap_std::ambient_authority;
use cap_std::fs::Dir;

pub const NAME: &str = "web";

/// dsh writes these only if they are missing, and does not start if one is empty.
const WRITTEN_ONCE: [&str; 2] = ["package.json", "cordis.patch.yml"];

/// Removes the files that a kill has left empty, so that dsh writes them again. No link leads out of `home`.
pub fn remove_empty_files(home: &Path) -> io::Result<()> {
    let home = Dir::open_ambient_dir(home, ambient_authority())?;
    let profile = home.open_dir(Path::new("profiles").join(NAME))?;
    for name in WRITTEN_ONCE {
        if profile.symlink_metadata(name).is_ok_and(|it| it.is_file() && it.len() == 0) {
            profile.remove_file(name)?;
        }
    }
    Ok(())
}
