//! A scripted model on loopback, so that a real dsh runs with no key and no network.
//! `--demo` and the tests both use it.

mod script;
mod server;

pub use server::start_model;

/// The environment that points a dsh at the scripted model and at nothing else.
pub fn environment(model_url: &str) -> Vec<(&'static str, String)> {
    vec![
        ("DEEPSEEK_BASE_URL", model_url.to_owned()),
        ("DEEPSEEK_API_KEY", "scripted-key".to_owned()),
        ("DSH_TELEMETRY_DISABLED", "1".to_owned()),
    ]
}
