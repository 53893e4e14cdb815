//! OpenID Connect: checks an issuer's tokens, and signs the console in.

mod issuer;
mod sign_in;
mod token;

pub use issuer::{Issuer, IssuerError};
pub use sign_in::{Grant, SignIn, SignInError};
pub use token::{TokenError, Verified, is_jwt};
