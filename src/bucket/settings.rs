//! Makes a cloud's client from the environment variables of object_store's builders.

use std::env;
use std::path::Path;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::multipart::MultipartStore;
use object_store::{ClientConfigKey, ObjectStore};
use tokio_rustls::rustls::crypto::ring;

use crate::url::Cloud;
use crate::{BucketError, ErrorKind, ObjectUrl, Result, redact_urls};

/// A part cannot go on where it was cut off, and the usual 30 s would never end one on a slow link.
pub(crate) const UPLOAD_TIMEOUT: &str = "10m";
const PREFIXES: [&str; 3] = ["AWS_", "GOOGLE_", "AZURE_"];
const SECRET_WORDS: [&str; 5] = ["KEY", "SECRET", "TOKEN", "PASSWORD", "SAS"];
/// A shorter value is no secret, and hiding it would tear words apart.
const SHORTEST_SECRET: usize = 8;
/// The library panics at a value that no header or host name can hold.
const IN_REQUESTS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SESSION_TOKEN",
    "AWS_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
];
/// The library quotes a path that it cannot open, and these are often given the key itself.
const GOOGLE_KEY_FILES: [&str; 4] = [
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "SERVICE_ACCOUNT",
];

pub(crate) trait Client: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Client for T {}

pub(crate) struct Connection {
    pub client: Box<dyn Client>,
    /// For messages, and to tell buckets of one name apart.
    pub endpoint: String,
}

/// It sends nothing yet. `timeout` is that of a request, unless a variable sets one.
pub(crate) fn connect(url: &ObjectUrl, timeout: Option<&str>) -> Result<Connection> {
    // It has no post-quantum key exchange, like the TLS between clients and servers.
    #[allow(deprecated)]
    let _already_installed = ring::default_provider().install_default();
    let refuse = |problem: &str| BucketError::new(ErrorKind::Invalid, url, problem);
    let prefix = match url.cloud {
        Cloud::S3 => PREFIXES[0],
        Cloud::Google => PREFIXES[1],
        Cloud::Azure => PREFIXES[2],
    };
    check_variables(url.cloud).map_err(|problem| refuse(&problem))?;
    let timeout = timeout.filter(|_| env::var_os(format!("{prefix}TIMEOUT")).is_none());
    let checked = |endpoint: Option<String>| match endpoint {
        Some(endpoint) => check_endpoint(&endpoint, prefix)
            .map(|()| Some(endpoint))
            .map_err(|problem| refuse(&problem)),
        None => Ok(None),
    };

    let (built, endpoint): (object_store::Result<Box<dyn Client>>, _) = match url.cloud {
        Cloud::S3 => {
            use AmazonS3ConfigKey as Setting;
            let mut builder = AmazonS3Builder::from_env().with_bucket_name(&url.bucket);
            if let Some(time) = timeout {
                builder = builder.with_config(Setting::Client(ClientConfigKey::Timeout), time);
            }
            let given = [Setting::S3Endpoint, Setting::Endpoint];
            let endpoint = checked(given.iter().find_map(|key| builder.get_config_value(key)))?;
            let built = builder.build().map(|client| Box::new(client) as _);
            (built, endpoint.unwrap_or("Amazon S3".into()))
        }
        Cloud::Google => {
            use GoogleConfigKey as Setting;
            let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(&url.bucket);
            if let Some(time) = timeout {
                builder = builder.with_config(Setting::Client(ClientConfigKey::Timeout), time);
            }
            let endpoint = checked(builder.get_config_value(&Setting::BaseUrl))?;
            let built = builder.build().map(|client| Box::new(client) as _);
            (built, endpoint.unwrap_or("Google Cloud Storage".into()))
        }
        Cloud::Azure => {
            use AzureConfigKey as Setting;
            let mut builder = MicrosoftAzureBuilder::from_env().with_container_name(&url.bucket);
            if let Some(time) = timeout {
                builder = builder.with_config(Setting::Client(ClientConfigKey::Timeout), time);
            }
            let endpoint = checked(builder.get_config_value(&Setting::Endpoint))?;
            let account = (builder.get_config_value(&Setting::AccountName)).unwrap_or_default();
            let built = builder.build().map(|client| Box::new(client) as _);
            (built, endpoint.unwrap_or(format!("Azure's {account}")))
        }
    };
    let client = built.map_err(|cause| {
        let cause = without_secrets(&cause.to_string());
        refuse(&format!("the {prefix}* variables cannot be used: {cause}"))
    })?;
    Ok(Connection { client, endpoint })
}

fn check_variables(cloud: Cloud) -> std::result::Result<(), String> {
    let is_spaced = |value: &str| !value.chars().all(|letter| letter.is_ascii_graphic());
    let is_no_file = |value: &str| !Path::new(value).exists();
    let (names, is_bad, problem): (&[&str], fn(&str) -> bool, _) = match cloud {
        Cloud::S3 => (
            &IN_REQUESTS,
            is_spaced,
            "holds a line break or a space; remove it",
        ),
        Cloud::Google => (
            &GOOGLE_KEY_FILES,
            is_no_file,
            "names no file; give a key's JSON in GOOGLE_SERVICE_ACCOUNT_KEY",
        ),
        Cloud::Azure => return Ok(()),
    };
    let bad = (names.iter()).find(|name| env::var(name).is_ok_and(|value| is_bad(&value)));
    bad.map_or(Ok(()), |name| Err(format!("{name} {problem}")))
}

/// The library would panic at some of these, and put others into its logs.
fn check_endpoint(endpoint: &str, prefix: &str) -> std::result::Result<(), String> {
    if endpoint.contains(['@', '?', '#']) {
        return Err(format!(
            "the endpoint has a user, a password or a query; give credentials in {prefix}* \
             variables of their own"
        ));
    }
    let is_plain = endpoint.chars().all(|letter| letter.is_ascii_graphic());
    let parsed = url::Url::parse(endpoint).ok().filter(|_| is_plain);
    let allows_http = env::var(format!("{prefix}ALLOW_HTTP"))
        .is_ok_and(|value| ["1", "true", "on", "yes", "y"].contains(&&*value.to_ascii_lowercase()));
    match parsed.as_ref().map(url::Url::scheme) {
        Some("https") => Ok(()),
        Some("http") if allows_http => Ok(()),
        Some("http") => Err(format!(
            "the endpoint {endpoint} has no TLS; use https://, or set {prefix}ALLOW_HTTP=true"
        )),
        _ => Err("the endpoint is no URL of the form https://HOST[:PORT]".into()),
    }
}

/// Hides what the environment gives as a credential, and any that a URL holds.
pub(crate) fn without_secrets(text: &str) -> String {
    let mut text = redact_urls(text);
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            && SECRET_WORDS.iter().any(|word| name.contains(word))
            && !name.ends_with("_FILE")
            && value.trim().len() >= SHORTEST_SECRET
        {
            text = text.replace(value.trim(), "***");
        }
    }
    text
}
