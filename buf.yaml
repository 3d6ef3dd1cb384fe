version: v2
modules:
  - path: .
    includes: [hotstage/protos]
lint:
  use: [STANDARD]
  except:
    # The folder follows the Python package, which holds the internal messages too.
    - DIRECTORY_SAME_PACKAGE
    - PACKAGE_DIRECTORY_MATCH
    # Generate and GenerateStream share their messages, so that a caller can switch.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - SERVICE_SUFFIX
  ignore_only:
    PACKAGE_VERSION_SUFFIX: [hotstage/protos/transfer.proto, hotstage/protos/worker.proto]
