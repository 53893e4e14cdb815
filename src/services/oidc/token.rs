//! Checks a JWT's signature, algorithm, issuer, audience and time.

use std::time::Duration;

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, Header, Validation};

use super::issuer::{Issuer, IssuerError};
use crate::config::Oidc;
use crate::domain::claims::Claims;
use crate::time::Timestamp;

/// How far the issuer's clock may be ahead. A token that has expired gets no such allowance.
const CLOCK_SKEW: Duration = Duration::from_mins(1);

pub struct Verified {
    pub claims: Claims,
    pub expires: Timestamp,
}

/// None repeats anything of the token.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the token is not a JWT that is signed with RSA, ECDSA or Ed25519")]
    Form,
    #[error("the token is not from auth.oidc.issuer")]
    OtherIssuer,
    #[error("the token is not signed with one of the issuer's keys")]
    Signature,
    #[error("the token is not for auth.oidc.audience")]
    Audience,
    #[error("the token has expired, or does not say when it does")]
    Expired,
    #[error("the token is not valid yet")]
    Early,
    #[error(transparent)]
    NoKeys(#[from] IssuerError),
}

pub fn is_jwt(token: &str) -> bool {
    token.starts_with("ey") && token.matches('.').count() == 2
}

impl Issuer {
    pub async fn verify(&self, token: &str, oidc: &Oidc) -> Result<Verified, TokenError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Form)?;
        // With these, the published key would be the secret.
        if matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512) {
            return Err(TokenError::Form);
        }
        // The claims come first, so that a token that is of no use anyway costs the issuer nothing.
        let claims: Claims =
            jsonwebtoken::dangerous::insecure_decode(token).map_err(|_| TokenError::Form)?.claims;
        let expires = check_claims(&claims, oidc, Timestamp::now())?;
        let is_signed = |keys: &[Jwk]| keys.iter().any(|key| has_signed(key, token, &header));
        // The issuer may have a new key.
        let is_signed = is_signed(&self.published(oidc).await?.keys)
            || self.read_again(oidc).await.is_ok_and(|newer| is_signed(&newer.keys));
        if is_signed { Ok(Verified { claims, expires }) } else { Err(TokenError::Signature) }
    }
}

/// Returns when it expires.
fn check_claims(claims: &Claims, oidc: &Oidc, now: Timestamp) -> Result<Timestamp, TokenError> {
    let time = |name| Some(Timestamp((claims.get(name)?.as_f64()? * 1000.0) as i64));
    if claims.get("iss").is_none_or(|issuer| *issuer != *oidc.issuer) {
        return Err(TokenError::OtherIssuer);
    }
    let audiences = claims
        .get("aud")
        .map(|aud| aud.as_array().map_or(std::slice::from_ref(aud), Vec::as_slice));
    if !audiences.unwrap_or_default().iter().any(|audience| *audience == *oidc.audience) {
        return Err(TokenError::Audience);
    }
    if time("nbf").is_some_and(|from| from > now.plus(CLOCK_SKEW)) {
        return Err(TokenError::Early);
    }
    time("exp").filter(|expires| *expires > now).ok_or(TokenError::Expired)
}

fn has_signed(key: &Jwk, token: &str, header: &Header) -> bool {
    let about = &key.common;
    let fits = (header.kid.is_none() || header.kid == about.key_id)
        && about.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
        && about.key_algorithm.is_none_or(|own| own.to_string().parse().ok() == Some(header.alg))
        && !matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
    let mut signature_only = Validation::new(header.alg);
    signature_only.required_spec_claims.clear();
    (signature_only.validate_exp, signature_only.validate_aud) = (false, false);
    fits && DecodingKey::from_jwk(key)
        .is_ok_and(|key| jsonwebtoken::decode::<Claims>(token, &key, &signature_only).is_ok())
}
