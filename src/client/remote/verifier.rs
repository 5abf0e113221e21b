//! Checks a server's certificate as rustls does, and also takes one that is itself trusted.
//!
//! `openssl req -x509` marks a self-signed certificate as an authority's, which rustls refuses for a
//! server. OpenSSL and gRPC take it if the client names that very certificate as its authority.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::crypto_provider;

#[derive(Debug)]
pub(super) struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    /// The user has named these as authorities.
    named: Vec<CertificateDer<'static>>,
}

impl Verifier {
    pub fn new(
        roots: Arc<RootCertStore>,
        named: Vec<CertificateDer<'static>>,
    ) -> Result<Self, crate::Error> {
        let usual = WebPkiServerVerifier::builder_with_provider(roots, crypto_provider()).build();
        let problem =
            "this system trusts no authority; name the one that signed the server's certificate";
        let usual = usual.map_err(|_| crate::Error::new(crate::Kind::BadSetting, problem))?;
        Ok(Self { usual, named })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(own, chain, name, ocsp, now) {
            // webpki has checked the dates before it comes to this, and not yet the name.
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(
                    cause.0.downcast_ref(),
                    Some(webpki::Error::CaUsedAsEndEntity)
                ) && self.named.iter().any(|named| named[..] == own[..]) =>
            {
                verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
