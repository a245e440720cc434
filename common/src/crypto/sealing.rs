//! AES-192-CBC, then HMAC-SHA256, under one "key string".

use aes::Aes192;
use aes::cipher::block_padding::{NoPadding, Pkcs7};
use aes::cipher::{BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};
use cbc::{Decryptor, Encryptor};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Sha256, Sha512};

use super::{Error, Secret, base64, from_base64, random, same_bytes};

const CIPHER_KEY_LEN: usize = 24;
const KEY_LEN: usize = CIPHER_KEY_LEN + 32;
const IV_LEN: usize = 16;
const MAC_LEN: usize = 32;
/// The start of every plaintext. Despite its name, no pickle is involved.
const MARK: &[u8] = b"pickle::";

#[derive(Clone)]
pub struct SealingKey {
    bytes: [u8; KEY_LEN],
}

impl SealingKey {
    pub fn generate() -> Result<Self, Error> {
        Self::from_bytes(&random::<KEY_LEN>()?)
    }

    pub fn parse(key_string: &str) -> Result<Self, Error> {
        Self::from_bytes(&from_base64(key_string).unwrap_or_default())
    }

    /// Returns a key that depends on this one and on `context`, and reveals neither.
    pub fn derive(&self, context: &[&[u8]]) -> Result<Self, Error> {
        let mut mac: Hmac<Sha512> = self.keyed()?;
        for part in context {
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        Self::from_bytes(&mac.finalize().into_bytes()[..KEY_LEN])
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let bytes: [u8; KEY_LEN] =
            bytes.try_into().map_err(|_| Error::BadKey("a key string holds 56 bytes"))?;
        Ok(Self { bytes })
    }

    pub fn key_string(&self) -> Secret {
        Secret::new(base64(&self.bytes))
    }

    /// Encrypts and signs `packed`. For a reply, `nonce` is the request's; otherwise it is empty.
    pub fn seal(&self, nonce: &str, packed: &[u8]) -> Result<Vec<u8>, Error> {
        let iv = random::<IV_LEN>()?;
        let plaintext = [MARK, nonce.as_bytes(), packed].concat();
        let ciphertext =
            self.cipher::<Encryptor<Aes192>>(&iv)?.encrypt_padded_vec::<Pkcs7>(&plaintext);
        let mut sealed = Vec::with_capacity(IV_LEN + ciphertext.len() + MAC_LEN);
        sealed.extend(iv);
        sealed.extend(ciphertext);
        sealed.extend(self.mac(&sealed)?);
        Ok(sealed)
    }

    /// Checks and decrypts what [`seal`](Self::seal) made with the same `nonce`.
    pub fn open(&self, nonce: &str, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        let (signed, mac) = sealed.split_last_chunk::<MAC_LEN>().ok_or(Error::NotAuthentic)?;
        let (iv, ciphertext) = signed.split_first_chunk::<IV_LEN>().ok_or(Error::NotAuthentic)?;
        if !same_bytes(&self.mac(signed)?, mac) {
            return Err(Error::NotAuthentic);
        }
        let mut plaintext = self
            .cipher::<Decryptor<Aes192>>(iv)?
            .decrypt_padded_vec::<Pkcs7>(ciphertext)
            .map_err(|_| Error::NotAuthentic)?;
        if !plaintext.strip_prefix(MARK).is_some_and(|rest| rest.starts_with(nonce.as_bytes())) {
            return Err(Error::NotAuthentic);
        }
        plaintext.drain(..MARK.len() + nonce.len());
        Ok(plaintext)
    }

    /// Decrypts the first bytes of the content **without authenticating them**. They are fit to
    /// choose a queue, and for nothing more.
    pub fn peek_unauthenticated(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        const MOST: usize = 256;
        let (iv, rest) = sealed.split_first_chunk::<IV_LEN>()?;
        let ciphertext = rest.get(..MOST.min(rest.len().checked_sub(MAC_LEN)?))?;
        let cipher: Decryptor<Aes192> = self.cipher(iv).ok()?;
        let plaintext = cipher.decrypt_padded_vec::<NoPadding>(ciphertext).ok()?;
        plaintext.strip_prefix(MARK).map(<[u8]>::to_vec)
    }

    fn cipher<C: KeyIvInit>(&self, iv: &[u8]) -> Result<C, Error> {
        C::new_from_slices(&self.bytes[..CIPHER_KEY_LEN], iv)
            .map_err(|_| Error::BadKey("no key for AES"))
    }

    fn mac(&self, data: &[u8]) -> Result<[u8; MAC_LEN], Error> {
        Ok(self.keyed::<Hmac<Sha256>>()?.chain_update(data).finalize().into_bytes().into())
    }

    fn keyed<M: KeyInit>(&self) -> Result<M, Error> {
        M::new_from_slice(&self.bytes[CIPHER_KEY_LEN..])
            .map_err(|_| Error::BadKey("no key for HMAC"))
    }
}

// These names were released, so they keep working.
impl SealingKey {
    #[doc(hidden)]
    pub fn glimpse(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        self.peek_unauthenticated(sealed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_untouched_message_opens_and_only_with_its_nonce() {
        let key = SealingKey::generate().unwrap();
        let sealed = key.seal("nonce", b"content").unwrap();
        assert_eq!(
            SealingKey::parse(key.key_string().expose()).unwrap().open("nonce", &sealed).unwrap(),
            b"content"
        );
        assert!(key.open("other", &sealed).is_err());
        for at in 0..sealed.len() {
            let mut altered = sealed.clone();
            altered[at] ^= 1;
            assert!(
                key.open("nonce", &altered).is_err() && key.open("nonce", &sealed[..at]).is_err()
            );
        }
    }

    #[test]
    fn derived_keys_depend_on_where_the_context_is_split() {
        let key = SealingKey::generate().unwrap();
        let derive = |context: &[&[u8]]| key.derive(context).unwrap().bytes;
        assert_eq!(derive(&[b"ab", b"c"]), derive(&[b"ab", b"c"]));
        let zeros = SealingKey::from_bytes(&[0; KEY_LEN]).unwrap();
        assert_eq!(
            hex::encode(&zeros.derive(&[b"a"]).unwrap().bytes[..8]),
            "d26bf27f61ae482f",
            "sessions outlive an upgrade"
        );
        assert_ne!(derive(&[b"ab", b"c"]), derive(&[b"a", b"bc"]));
    }
}
