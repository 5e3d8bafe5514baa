//! What to tell the user about a failed request.

use super::credentials::Life;
use super::failure::{Failure, Topic};
use super::provider::{Client, Cloud};
use crate::util::error::{Error, ErrorKind};

const PROXY_HINT: &str = "check that variable, or add the server to $no_proxy to reach it without the proxy";

pub(super) fn explain(failure: &Failure, action: &str, url: &str, cloud: &Cloud, client: &Client) -> Error {
    let Cloud { server, endpoint_setting, .. } = cloud;
    let endpoint = &client.endpoint;
    let error = |errno: Option<i32>, cause: String| {
        Error::new(ErrorKind::Storage { errno, path: url.into() }, format!("cannot {action} {url}: {cause}"))
    };
    let check_endpoint = format!("check {endpoint_setting}: {endpoint} should be {server}");
    match failure {
        Failure::Unreachable { errno, .. } => error(*errno, format!("cannot reach {endpoint}: {failure}"))
            .hint(format!("check the network and {endpoint_setting}")),
        Failure::Proxy(_) => error(None, format!("cannot reach {endpoint}: {failure}")).hint(PROXY_HINT),
        Failure::Broken { errno, .. } => error(*errno, format!("the connection to {endpoint} failed: {failure}"))
            .hint("try again; to wait longer, raise $TENSORKEEP_S3_TIMEOUT, which is in seconds"),
        Failure::Untrusted { hint, .. } => {
            error(None, format!("cannot make a secure connection to {endpoint}: {failure}")).hint(hint)
        }
        Failure::Credentials { hint, cause, .. } => error(None, failure.to_string()).hint(match &**cause {
            Failure::Untrusted { hint, .. } => hint.to_string(),
            Failure::Proxy(_) => PROXY_HINT.into(),
            cause if cause.is_retryable() => format!("check the network, and try again; if that fails, {hint}"),
            _ => hint.to_string(),
        }),
        Failure::InvalidResponse => {
            error(None, format!("the answer does not look like it came from {server}")).hint(check_endpoint)
        }
        _ => match refusal(failure, cloud, client) {
            Some((errno, cause, hint)) => error(Some(errno), format!("{cause} ({failure})")).hint(hint),
            None if failure.is_retryable() => {
                error(None, format!("{failure}, and retrying did not help")).hint("try again later")
            }
            None => error(None, failure.to_string()).hint(check_endpoint),
        },
    }
}

/// The error number, the cause and the hint for a refusal that is understood.
fn refusal(failure: &Failure, cloud: &Cloud, client: &Client) -> Option<(i32, String, String)> {
    let Failure::Refused { topic, region, .. } = failure else { return None };
    let (bucket, endpoint, origin) = (cloud.bucket, &client.endpoint, client.credentials.origin());
    let denied = |cause: String, hint: &str| (libc::EACCES, cause, hint.to_owned());
    let not_allowed = |hint: &str| denied(format!("the key from {origin} is not allowed to do this"), hint);
    Some(match failure.answer() {
        _ if failure.is_retryable() => return None,
        (_, "NoSuchBucket" | "InvalidBucketName" | "ContainerNotFound" | "InvalidResourceName") => (
            libc::ENOENT,
            format!("{endpoint} has no such {bucket}"),
            format!("check its name, or create it yourself; tensorkeep does not create {bucket}s"),
        ),
        (301 | 307, _) | (400, "AuthorizationHeaderMalformed") if region.is_some() => (
            libc::EINVAL,
            "the bucket is in another region".into(),
            format!("set AWS_REGION={}; if you have set an endpoint, it must be in that region too", region.as_ref()?),
        ),
        (_, "PathStyleRequestNotAllowed" | "SecondLevelDomainForbidden") => (
            libc::EINVAL,
            format!("{endpoint} wants the bucket in the host name"),
            "set AWS_S3_ADDRESSING_STYLE=virtual, or `addressing_style = virtual` under `s3 =` in the profile".into(),
        ),
        (_, "InvalidAccessKeyId") => denied(
            format!("{endpoint} does not know the access key from {origin}"),
            match client.credentials.life() {
                Life::Permanent => "check the access key id, and that it is for this server",
                _ => "check that the key is for this server, and has not expired",
            },
        ),
        (_, "SignatureDoesNotMatch") => {
            denied(format!("the secret key from {origin} is wrong"), "copy the secret key again")
        }
        (_, "ExpiredToken" | "InvalidToken" | "InvalidTokenId") => denied(
            format!("the session token from {origin} is not valid"),
            "get a new one, or use a profile with SSO, role_arn or credential_process, whose keys are renewed for you",
        ),
        (_, "RequestTimeTooSkewed") => {
            denied("this machine's clock is too far from the server's".into(), "correct this machine's clock")
        }
        (_, "InvalidObjectState" | "BlobArchived") => denied(
            "the object has been archived".into(),
            "restore it, and take the store out of the lifecycle rule that archives objects",
        ),
        (_, "BlobImmutableDueToPolicy" | "BlobImmutableDueToLegalHold" | "RetentionPolicyNotMet") => denied(
            format!("the {bucket} does not allow its objects to be changed or deleted"),
            "remove its retention policy or legal hold, or keep the store elsewhere",
        ),
        (_, "UserProjectMissing") => denied(
            "this is a requester-pays bucket, and tensorkeep supports those only on S3".into(),
            "copy what you need with `gcloud storage cp --billing-project`",
        ),
        (_, code) if code.starts_with("KMS.") || *topic == Some(Topic::Kms) => denied(
            format!("the key from {origin} cannot use the bucket's KMS key"),
            "check that the KMS key is enabled, and that it allows kms:GenerateDataKey and kms:Decrypt",
        ),
        (403, "") if *topic == Some(Topic::WebPage) => denied(
            "a proxy or gateway seems to have blocked the request, since the answer is a web page".into(),
            "ask for this server to be allowed, or add it to $no_proxy to reach it without the proxy",
        ),
        (401 | 403, _) | (_, "ResourceNotFound" | "PublicAccessNotPermitted")
            if client.credentials.life() == Life::NoKey =>
        {
            let hint = format!("set {}, and unset ${}", cloud.key_settings, cloud.unsigned_variable);
            denied("this needs a key, but the request was sent without one".into(), &hint)
        }
        (401, _) | (403, "AuthenticationFailed") => denied(
            format!("the key from {origin} is wrong or has expired"),
            "get a new one, and check this machine's clock",
        ),
        (403, "AuthorizationFailure") => {
            not_allowed("check the key, and that the account's firewall lets this machine in")
        }
        (403, _) if *topic == Some(Topic::ExplicitDeny) => not_allowed(
            "a policy forbids it; if the policy demands encryption, set $AWS_SERVER_SIDE_ENCRYPTION and \
             $AWS_SSE_KMS_KEY_ID",
        ),
        (403, _) => not_allowed(cloud.permissions),
        (507, _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded") => (
            libc::ENOSPC,
            format!("the {bucket} is full"),
            "raise its quota or delete some other object first; even `tensorkeep rm` and `tensorkeep gc` \
             need a little free space"
                .into(),
        ),
        _ => return None,
    })
}
