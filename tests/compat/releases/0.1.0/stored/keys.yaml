branch-app: branch-secret
risk-desk:
  key: [old-secret, new-secret]
  max-streams: 0
  max_concurrent_requests: 8
hashed:
  sha256: 4e598f5daafc2fda61641ddbb5956deb23fde6616366dc9dd5a7c9f47da4d787
