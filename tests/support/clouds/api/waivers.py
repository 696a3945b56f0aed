"""Where a vendor's OpenAPI document is wrong or old. Each pattern matches a whole finding of the conformance check."""

WAIVERS = {
    "vast": [
        # Vast's own SDK sends all of these.
        r"POST /api/v0/bundles request\.type: enum",  # "on-demand"
        r"POST /api/v0/bundles request\.order: minItems",  # one [field, direction] pair
        r"POST /api/v0/bundles request\.\w+\.(eq|neq|gt|gte|lt|lte|in|notin): undeclared",  # any operator, any field
        r"POST /api/v0/bundles request\.ask_contract_id: undeclared",  # this one as public clients send it
        r"PUT /api/v0/asks/\{id\} request\.(client_id|extra): undeclared",
        r"PUT /api/v0/asks/\{id\} request\.env: type",  # an object
        r"PUT /api/v0/asks/\{id\} request\.runtype: enum",  # "ssh_direc ssh_proxy"
        r"PUT /api/v0/asks/\{id\} request\.\w+: null",  # for whatever is not set
        r"GET /api/v0/instances/\{id\} query\.owner: undeclared",
        # The SDK reads null for an instance that is gone. The other two have these shapes in the document's own list.
        r"GET /api/v0/instances/\{id\} reply\.instances: null",
        r"GET /api/v0/instances/\{id\} reply\.instances\.(ports|extra_env\[\]): type",
        # Left out of the schemas: the instance's own key, and the credit that Vast's command line shows.
        r"PUT /api/v0/asks/\{id\} reply\.instance_api_key: undeclared",
        r"PUT /api/v0/instances/\{id\} reply\.msg: undeclared",  # says that a start is queued
        r"GET /api/v0/users/current reply\.credit: undeclared",
    ],
    "runpod": [
        # Later revisions of the document page the list.
        r"GET /v2/pods (query\.(cursor|limit)|reply\.pagination): undeclared",
        # Its older API, which has a guide and no such document.
        r"POST /graphql operation: undeclared",
        # Its guide describes pods that are started again with zero GPUs.
        r"(GET|POST) /v2/pods\S* reply(\.pods\[\])?\.gpu\.count: minimum",
    ],
    "lambda": [],
    "paperspace": [],
    "thunder": [
        # The document predates the removal of `mode` and the v2 offers, and omits the CLI's key check.
        r"POST /instances/create request\.mode: required",
        r"GET /v2/(pricing|specs|status) operation: undeclared",
        r"GET /v1/auth/validate operation: undeclared",
        # Thunder's own command line sends this before it connects.
        r"GET /instances/list query\.update_ips: undeclared",
    ],
    "shadeform": [
        # The document predates spot.
        r"GET /instances/types reply\.instance_types\[\]\.availability\[\]\.(rental_type|hourly_price): undeclared",
        r"POST /instances/create request\.rental_type: undeclared",
        r"GET /instances(/\{id\}/info)? reply(\.instances\[\])?\.rental_terms: undeclared",
        # It requires a time of deletion even of a living instance. That this is null is our assumption.
        r"GET /instances(/\{id\}/info)? reply(\.instances\[\])?\.deleted_at: null",
        # Its description of the call says that null clears a value, but its schema does not allow that.
        r"POST /instances/\{id\}/update request\.(auto_delete|alert): null",
    ],
}
