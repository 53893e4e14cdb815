//! The options of a PostgreSQL or MySQL URL, as libpq, Prisma and the drivers of Node.js spell them.
//!
//! sqlx is given only those that it knows. It would log the others with their values, or ignore them without a word.

use std::collections::BTreeMap;

use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

use crate::text::excerpt;

const POSTGRES: &str = "sslmode sslrootcert sslcert sslkey statement-cache-capacity host hostaddr port dbname \
    user password application_name options";
const MYSQL: &str = "sslmode sslca sslcert sslkey statement-cache-capacity tls-sni-servername charset collation \
    socket timezone time-zone";
/// For a pool, which the mirror does not have, and for waits, which it limits itself.
const NEEDLESS: &str = "connection_limit pool_timeout connect_timeout socket_timeout statement_cache_size pgbouncer \
    connectionlimit connecttimeout acquiretimeout allowpublickeyretrieval uselibpqcompat";

/// How far a connection is protected.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
enum Tls {
    Off,
    IfOffered,
    Encrypted,
    TrustedIssuer,
    TrustedHost,
}

struct Options {
    url: Url,
    /// By their names in lower case.
    values: BTreeMap<String, String>,
}

pub struct Postgres {
    pub options: PgConnectOptions,
    pub schema: Option<String>,
    pub keeps_statements: bool,
}

pub fn postgres(url: &str, warnings: &mut Vec<String>) -> Result<Postgres, String> {
    let mut given = Options::read(url, "sslrootcert")?;
    let (schema, least) = (given.values.remove("schema"), given.take_tls("sslrootcert"));
    // A pooler in transaction mode would lose a named statement.
    let capacity = given.values.entry("statement-cache-capacity".into()).or_insert("0".into());
    let keeps_statements = capacity != "0";
    let options =
        PgConnectOptions::from_url(&given.into_url(POSTGRES, warnings)).map_err(invalid)?;
    let mode = match (options.get_ssl_mode(), least) {
        (mode, Tls::Off | Tls::IfOffered) => mode,
        (PgSslMode::VerifyFull, _) | (_, Tls::TrustedHost) => PgSslMode::VerifyFull,
        (PgSslMode::VerifyCa, _) | (_, Tls::TrustedIssuer) => PgSslMode::VerifyCa,
        (_, Tls::Encrypted) => PgSslMode::Require,
    };
    // PgBouncer refuses a connection that sets `extra_float_digits`.
    Ok(Postgres {
        options: options.ssl_mode(mode).extra_float_digits(None),
        schema,
        keeps_statements,
    })
}

pub fn mysql(url: &str, warnings: &mut Vec<String>) -> Result<MySqlConnectOptions, String> {
    let mut given = Options::read(url, "sslca")?;
    let least = given.take_tls("sslca");
    let options =
        MySqlConnectOptions::from_url(&given.into_url(MYSQL, warnings)).map_err(invalid)?;
    let mode = match (options.get_ssl_mode(), least) {
        (mode, Tls::Off | Tls::IfOffered) => mode,
        (MySqlSslMode::VerifyIdentity, _) | (_, Tls::TrustedHost) => MySqlSslMode::VerifyIdentity,
        (MySqlSslMode::VerifyCa, _) | (_, Tls::TrustedIssuer) => MySqlSslMode::VerifyCa,
        (_, Tls::Encrypted) => MySqlSslMode::Required,
    };
    Ok(options.ssl_mode(mode))
}

pub fn ignored(name: &str) -> String {
    format!("the option {:?} is not supported, and is ignored", excerpt(name, 40))
}

fn invalid(error: impl std::error::Error) -> String {
    format!("is not a valid URL: {error}")
}

impl Options {
    /// `authority` is the driver's name for the certificate of the server's issuer.
    fn read(url: &str, authority: &str) -> Result<Self, String> {
        let (url, mut values) = (Url::parse(url).map_err(invalid)?, BTreeMap::<_, String>::new());
        for (name, value) in url.query_pairs().into_owned() {
            let name = match name.to_lowercase().as_str() {
                "ssl-ca" | "sslca" | "ssl-root-cert" | "sslrootcert" => authority.to_owned(),
                name @ ("ssl-mode" | "ssl-cert" | "ssl-key") => name.replace('-', ""),
                name => name.to_owned(),
            };
            let earlier = values.remove(&name).filter(|_| name == "options");
            values.insert(name, earlier.map_or(value.clone(), |it| format!("{it} {value}")));
        }
        // To Prisma it is the issuer's. A client's would come with its key.
        if !values.contains_key("sslkey")
            && let Some(path) = values.remove("sslcert")
        {
            values.entry(authority.to_owned()).or_insert(path);
        }
        Ok(Self { url, values })
    }

    /// What the options beside `sslmode` ask for. A value that is not known asks for the most.
    fn take_tls(&mut self, authority: &str) -> Tls {
        let mode = self.values.get("sslmode").map(|mode| mode.to_lowercase()).unwrap_or_default();
        let (is_off, is_unchecked) = (mode.starts_with("disable"), mode == "no-verify");
        if is_unchecked {
            self.values.remove("sslmode");
        }
        // libpq's name for the system's certificates.
        let is_of_system = self.values.get(authority).is_some_and(|path| path == "system");
        if is_of_system {
            self.values.remove(authority);
        }
        let mut take = |name| self.values.remove(name).map(|it| it.to_lowercase().replace(' ', ""));
        let least = |value: Option<String>| match value.as_deref() {
            None | Some("false" | "0" | "no" | "off" | "disable" | "prefer") => Tls::IfOffered,
            Some("require" | "no-verify" | "skip-verify") => Tls::Encrypted,
            Some(json) if json.contains(r#""rejectunauthorized":false"#) => Tls::Encrypted,
            Some(_) => Tls::TrustedHost,
        };
        let asked = ["ssl", "usessl", "requiressl", "tls"].map(|name| least(take(name)));
        let strictest = asked.into_iter().fold(Tls::IfOffered, Tls::max);
        let (of_ssl, accept) =
            (if is_unchecked { Tls::Encrypted } else { strictest }, take("sslaccept"));
        match accept.as_deref() {
            _ if is_off => Tls::Off,
            // To Prisma it turns TLS on only for MySQL.
            Some("accept_invalid_certs") if self.url.scheme().starts_with("postgres") => {
                of_ssl.min(Tls::Encrypted)
            }
            Some("accept_invalid_certs") => Tls::Encrypted,
            Some(_) => Tls::TrustedHost,
            None if is_of_system => Tls::TrustedHost,
            None if self.values.contains_key(authority) && !is_unchecked => {
                of_ssl.max(Tls::TrustedIssuer)
            }
            None => of_ssl,
        }
    }

    fn into_url(mut self, known: &str, warnings: &mut Vec<String>) -> Url {
        let is_in = |list: &str, name: &str| list.split(' ').any(|it| it == name);
        let (kept, others): (Vec<_>, Vec<_>) = (self.values.into_iter())
            .partition(|(name, _)| is_in(known, name.split('[').next().unwrap_or_default()));
        let unmet = others.iter().filter(|(name, _)| !is_in(NEEDLESS, name));
        warnings.extend(unmet.map(|(name, _)| ignored(name)));
        self.url.query_pairs_mut().clear().extend_pairs(kept);
        self.url
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_gets_less_tls_than_it_asks_for() {
        for (query, expected) in [
            ("connection_limit=5", ["Prefer", "Preferred"]),
            ("ssl=false", ["Prefer", "Preferred"]),
            ("ssl=true", ["VerifyFull", "VerifyIdentity"]),
            ("useSSL=True&requireSSL=false", ["VerifyFull", "VerifyIdentity"]),
            (r#"ssl={"rejectUnauthorized":true}"#, ["VerifyFull", "VerifyIdentity"]),
            (r#"ssl={"rejectUnauthorized": false}"#, ["Require", "Required"]),
            ("sslaccept=strict", ["VerifyFull", "VerifyIdentity"]),
            ("ssl=true&sslaccept=accept_invalid_certs", ["Require", "Required"]),
            ("sslmode=no-verify&sslcert=ca.pem", ["Require", "Required"]),
            ("sslaccept=accept_invalid_certs", ["Prefer", "Required"]),
            ("sslcert=ca.pem", ["VerifyCa", "VerifyCa"]),
            ("sslcert=mine.pem&sslkey=mine.key", ["Prefer", "Preferred"]),
            ("sslrootcert=system", ["VerifyFull", "VerifyIdentity"]),
        ] {
            let (url, warnings) =
                (|scheme| format!("{scheme}://u:p@db/d?{query}"), &mut Vec::new());
            let modes = [
                format!(
                    "{:?}",
                    postgres(&url("postgres"), warnings).unwrap().options.get_ssl_mode()
                ),
                format!("{:?}", mysql(&url("mysql"), warnings).unwrap().get_ssl_mode()),
            ];
            assert_eq!(
                (modes.each_ref().map(|it| &**it), warnings.len()),
                (expected, 0),
                "{query}"
            );
        }
    }
}
