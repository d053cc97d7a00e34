#include <iostream>

#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"

int main() {
  const auto server = tandem::c10d::TcpStoreServer::Start("127.0.0.1").value();
  const auto store =
      tandem::c10d::TcpStore::Connect("127.0.0.1", server->port()).value();
  std::cout << "count " << store->Add("count", 7).value() << '\n';
}
