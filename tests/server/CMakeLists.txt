# Through the shared library, which shows that the server needs only the public API.
tandem_test(server SOURCES protocol_test.cpp reply_parser_test.cpp translation_test.cpp
            LINK tandem_server tandem::tandem)
